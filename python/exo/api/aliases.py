"""Aliases, for the routes that list or delete models."""

from exo.api.errors import JsonObject
from exo_rs import InvalidRequestError, Node, NotFoundError
from exo_rs.types import ModelSettings


def is_alias(entry: ModelSettings) -> bool:
    return entry["name"] != entry["model"]


def aliases_of(node: Node, cards: list[JsonObject]) -> list[tuple[str, JsonObject]]:
    """The name of each alias of these models, with its model's card."""
    by_id = {card["modelId"]: card for card in cards}
    aliases = filter(is_alias, node.model_settings())
    return [(it["name"], by_id[it["model"]]) for it in aliases if it["model"] in by_id]


async def delete_if_alias(node: Node, name: str) -> bool:
    try:
        entry = await node.get_model_settings(name)
    except (NotFoundError, InvalidRequestError):
        return False
    if is_alias(entry):
        await node.delete_model_settings(entry["name"])
    return is_alias(entry)
