"""Ollama's routes that make one model of another, which here give it an alias with settings."""

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field, model_validator

from exo.api import unsupported
from exo.api.aliases import is_alias
from exo.api.dialects.ollama import NDJSON, Options, line, model_name
from exo.api.errors import JsonObject, invalid
from exo.api.routes.model_settings import SamplingSettings
from exo.api.routing import Body, Count, ModelName, ThisNode, new_router
from exo_rs import Node
from exo_rs.types import ModelSettings, Sampling

_SUCCESS = {"status": "success"}
_OLLAMAS_NAMES = {
    "repetition_penalty": "repeat_penalty",
    "repetition_context_size": "repeat_last_n",
}
_STORED = {*SamplingSettings.model_fields, *_OLLAMAS_NAMES.values(), "num_ctx"}
#: These tune how Ollama runs a model, and change no answer.
_HINTS = {"num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "use_mmap", "use_mlock"}
_NEUTRAL = unsupported.SAMPLING | {"num_predict": (-1, -2), "seed": (-1,)}

router = new_router("Ollama")


class Parameters(Options):
    """A request may carry options that mean nothing here, but none is stored and then ignored."""

    num_ctx: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, given: object) -> object:
        for name, value in given.items() if isinstance(given, dict) else ():
            is_neutral = value in (None, [], *_NEUTRAL.get(name, ()))
            if not (is_neutral or name in _STORED or name in _HINTS):
                message = f"the parameter {name} cannot be stored with a model; leave it out"
                raise invalid(f"parameters.{name}", message)
        return given


class CreateRequest(unsupported.Screened):
    unsupported = unsupported.OLLAMA_CREATE

    model: ModelName | None = None
    name: ModelName | None = None
    source: ModelName | None = Field(default=None, alias="from")
    system: str | None = None
    parameters: Parameters | None = None
    stream: bool | None = None


class CopyRequest(Body):
    source: ModelName
    destination: ModelName


def described(settings: ModelSettings) -> JsonObject:
    """The fields of `/api/show` that hold a model's settings."""
    values = {_OLLAMAS_NAMES.get(name, name): value for name, value in settings["sampling"].items()}
    if values.get("repeat_last_n") == 0:
        # Ollama's 0 turns the penalty off.
        values["repeat_last_n"] = -1
    if settings["context_length"]:
        values["num_ctx"] = settings["context_length"]
    fields = {}
    modelfile = [f"FROM {settings['model']}"]
    if system := settings["system"]:
        fields["system"] = system
        modelfile.append(f'SYSTEM """{system}"""')
    if values:
        fields["parameters"] = "\n".join(f"{name:30} {value}" for name, value in values.items())
        modelfile += [f"PARAMETER {name} {value}" for name, value in values.items()]
    return fields | {"modelfile": "\n".join(modelfile)}


def tagged(alias: str) -> str:
    """As Ollama lists it, which is how its clients look for it."""
    return alias if ":" in alias else f"{alias}:latest"


def parent_of(settings: ModelSettings) -> JsonObject:
    return {"parent_model": settings["model"]} if is_alias(settings) else {}


async def _derive(
    node: Node, name: str, source: str, system: str | None, parameters: Parameters
) -> None:
    """As in Ollama, `name` starts with a copy of all that applies to `source`."""
    base = await node.get_model_settings(model_name(source), effective=True)
    is_the_model = model_name(name).lower() == base["model"].lower()
    given = parameters.settings()
    given.pop("seed", None)
    given.pop("logit_bias", None)
    sampling: Sampling = {**base["sampling"], **given}
    asked, bound = parameters.num_ctx, base["context_length"]
    if not is_the_model and asked and bound and asked > bound:
        raise invalid(
            "parameters.num_ctx",
            f"num_ctx is {asked}, but an alias has its model's context, which is set to {bound}; "
            f"raise that with `exo set {base['model']} --context-length {asked}`",
        )
    await node.set_model_settings(
        name,
        model=base["model"],
        system=system or base["system"],
        sampling=sampling,
        # A Modelfile's raises Ollama's short default, and an alias has all of its model's anyway.
        context_length=(asked or bound) if is_the_model else None,
    )


@router.post("/copy")
async def copy(body: CopyRequest, node: ThisNode) -> JsonObject:
    """Makes `destination` an alias, with a copy of the settings. No file is copied."""
    await _derive(node, body.destination, body.source, None, Parameters())
    return _SUCCESS


@router.post("/create")
async def create(body: CreateRequest, node: ThisNode) -> Response:
    """Makes `model` an alias of the one in `from`, with a system prompt and parameters."""
    if not (name := body.model or body.name):
        raise invalid("model", "model is required")
    if not body.source:
        raise invalid("from", "from is required, and names the model to start from")
    await _derive(node, name, body.source, body.system, body.parameters or Parameters())
    if body.stream is False:
        return JSONResponse(_SUCCESS)
    return Response(line(_SUCCESS), media_type=NDJSON)
