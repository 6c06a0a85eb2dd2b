"""Aliases, and the defaults of a model's requests."""

from typing import cast

from exo.api.errors import JsonObject
from exo.api.routing import Count, ExactBody, Limit, ModelName, ThisNode, new_router
from exo_rs.types import Sampling

router = new_router("Models")


class SamplingSettings(ExactBody):
    temperature: float | None = None
    top_p: float | None = None
    top_k: Limit | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_context_size: Limit | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None


class SettingsBody(ExactBody):
    """A misspelt field is refused, since it would unset the one that was meant."""

    #: Ignored, so that an entry can be sent back as it was read.
    name: ModelName | None = None
    model: ModelName | None = None
    system: str | None = None
    sampling: SamplingSettings | None = None
    context_length: Count | None = None


@router.get("/v1/model-settings")
async def list_settings(node: ThisNode) -> JsonObject:
    """An entry whose `name` is not its `model` is an alias."""
    return {"settings": node.model_settings()}


@router.get("/v1/model-settings/{name:path}")
async def get_settings(name: str, node: ThisNode, effective: bool = False) -> JsonObject:
    """With `effective`, an alias's settings are laid over its model's."""
    return dict(await node.get_model_settings(name, effective=effective))


@router.put("/v1/model-settings/{name:path}")
async def put_settings(name: str, body: SettingsBody, node: ThisNode) -> JsonObject:
    """Replaces the entry. With a `model`, the name becomes an alias of that one."""
    entry = await node.set_model_settings(
        name,
        model=body.model,
        system=body.system,
        sampling=cast(Sampling, body.sampling.model_dump()) if body.sampling else None,
        context_length=body.context_length,
    )
    return dict(entry)


@router.delete("/v1/model-settings/{name:path}")
async def delete_settings(name: str, node: ThisNode) -> JsonObject:
    """Removes an alias, or a model's settings. The model's files stay."""
    return dict(await node.delete_model_settings(name))
