"""The dicts that `exo_rs` takes and gives, for type checkers.

Requests and events mirror `rust/types/src/generation`, whose comments say what each field means.
"""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

#: What only a chat template or a grammar gives a meaning to: messages, tools and schemas.
JsonObject = dict[str, Any]


class Sampling(TypedDict, total=False):
    """An unset field takes the model's setting, then the card's value, then the default."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    repetition_context_size: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: dict[int, float]


class ModelSettings(TypedDict):
    """A model's own settings, or an alias's if `name` is not `model`."""

    name: str
    model: str
    system: str | None
    #: Only the fields that are set, which are never `seed` or `logit_bias`.
    sampling: Sampling
    context_length: int | None


class NamedTool(TypedDict):
    name: str


ToolChoice = Literal["auto", "required"] | NamedTool


class Chat(TypedDict):
    """A conversation in OpenAI's form."""

    messages: Sequence[JsonObject]
    #: The system prompt, unless the messages have one. Unset, it is that of the model's settings.
    default_system: NotRequired[str | None]
    tools: NotRequired[Sequence[JsonObject]]
    tool_choice: NotRequired[ToolChoice]
    parallel_calls: NotRequired[bool | None]
    enable_thinking: NotRequired[bool | None]
    reasoning_effort: NotRequired[str | None]
    template_kwargs: NotRequired[JsonObject]
    truncate: NotRequired[bool]
    continue_final_message: NotRequired[bool | None]
    add_generation_prompt: NotRequired[bool | None]
    context: NotRequired[list[int]]
    omit_tool_image_links: NotRequired[bool]


EmbedInput = str | list[int]


class Embed(TypedDict):
    inputs: Sequence[EmbedInput]
    truncate: NotRequired[bool]
    dimensions: NotRequired[int | None]
    require_special_tokens: NotRequired[bool]


class Rerank(TypedDict):
    query: str
    documents: Sequence[str]
    instruction: NotRequired[str | None]
    truncate: NotRequired[bool]
    max_tokens_per_doc: NotRequired[int | None]
    max_tokens_per_pair: NotRequired[int | None]
    raw_scores: NotRequired[bool]


ImageQuality = Literal["low", "medium", "high"]
ImageFormat = Literal["png", "jpeg", "webp"]


class Image(TypedDict):
    """What is unset takes the model's default. The seed is the request's."""

    prompt: str
    negative_prompt: NotRequired[str | None]
    #: The pictures to edit, as data URLs.
    images: NotRequired[Sequence[str]]
    n: NotRequired[int]
    #: `WIDTHxHEIGHT`, or `auto`.
    size: NotRequired[str | None]
    quality: NotRequired[ImageQuality]
    num_inference_steps: NotRequired[int | None]
    guidance: NotRequired[float | None]
    num_sync_steps: NotRequired[int | None]
    partial_images: NotRequired[int]
    output_format: NotRequired[ImageFormat]
    output_compression: NotRequired[int | None]


class ChatPrompt(TypedDict):
    chat: Chat


class TextPrompt(TypedDict):
    text: str


class TokensPrompt(TypedDict):
    tokens: list[int]


class Infill(TypedDict):
    prefix: str
    suffix: str


class InfillPrompt(TypedDict):
    infill: Infill


class EmbedPrompt(TypedDict):
    embed: Embed


class RerankPrompt(TypedDict):
    rerank: Rerank


class ImagePrompt(TypedDict):
    image: Image


Prompt = (
    ChatPrompt | TextPrompt | TokensPrompt | InfillPrompt | EmbedPrompt | RerankPrompt | ImagePrompt
)


class RegexGrammar(TypedDict):
    regex: str


class SourceGrammar(TypedDict):
    #: Lark or GBNF.
    source: str


class ChoiceGrammar(TypedDict):
    choice: list[str]


Grammar = RegexGrammar | SourceGrammar | ChoiceGrammar


class Request(TypedDict):
    """What `Node.generate` and `Node.count_tokens` take."""

    model: str
    prompt: Prompt
    max_tokens: NotRequired[int | None]
    sampling: NotRequired[Sampling]
    stop: NotRequired[list[str]]
    json_schema: NotRequired[JsonObject | None]
    grammar: NotRequired[Grammar | None]
    echo: NotRequired[bool]
    prompt_logprobs: NotRequired[int | None]
    add_special_tokens: NotRequired[bool]
    stop_token_ids: NotRequired[list[int]]
    min_tokens: NotRequired[int]
    top_logprobs: NotRequired[int | None]
    ignore_eos: NotRequired[bool]
    raw_output: NotRequired[bool]
    #: The earlier name for both of those.
    bench: NotRequired[bool]
    use_prefix_cache: NotRequired[bool]
    speculate: NotRequired[bool]
    count_only: NotRequired[bool]
    #: How long a model that was loaded on demand may then be idle: seconds, or such as "5m".
    keep_alive: NotRequired[float | str | None]


class Started(TypedDict):
    type: Literal["started"]
    prompt_tokens: int


class PrefillProgress(TypedDict):
    type: Literal["prefill_progress"]
    processed_tokens: int
    total_tokens: int


class Logprob(TypedDict):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprobs(TypedDict):
    chosen: Logprob
    top: list[Logprob]
    #: For a prompt's token, its place among all tokens: 1 is the likeliest.
    rank: int | None


class PromptToken(TypedDict):
    id: int
    text: str
    logprobs: TokenLogprobs | None


class PromptTokens(TypedDict):
    type: Literal["prompt_tokens"]
    start: int
    tokens: list[PromptToken]


class ToolCallDelta(TypedDict):
    """More of the call at `index` in `Finished`. Only its first delta has a name."""

    index: int
    id: str | None
    name: str | None
    #: The next piece of the JSON text.
    arguments: str


class Token(TypedDict):
    type: Literal["token"]
    id: int
    text: str
    reasoning: str
    logprobs: TokenLogprobs | None
    tool_calls: list[ToolCallDelta]


class Embedding(TypedDict):
    type: Literal["embedding"]
    index: int
    values: list[float]


class Score(TypedDict):
    type: Literal["score"]
    index: int
    score: float


class ImageProgress(TypedDict):
    type: Literal["image_progress"]
    index: int
    stage: Literal["encoding", "denoising", "decoding"]
    steps_done: int
    steps: int


class ImageFields(TypedDict):
    index: int
    base64: str
    format: ImageFormat
    #: `WIDTHxHEIGHT`.
    size: str
    seed: int
    steps: int
    seconds: float


class ImagePreview(TypedDict):
    type: Literal["image_preview"]
    partial_index: int
    total_partials: int
    image: ImageFields


class ImageMade(ImageFields):
    type: Literal["image"]


class ToolCall(TypedDict):
    id: str | None
    name: str
    #: JSON text.
    arguments: str
    #: Cut off or malformed after it was announced, and so not to be run.
    incomplete: bool


class Usage(TypedDict):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class Stats(TypedDict):
    prompt_tps: float
    generation_tps: float
    peak_memory_bytes: int


class Finished(TypedDict):
    type: Literal["finished"]
    reason: Literal["stop", "length", "tool_calls"]
    stop_sequence: str | None
    tool_calls: list[ToolCall]
    usage: Usage
    stats: Stats


#: What a `Generation` yields.
Event = (
    Started
    | PrefillProgress
    | PromptTokens
    | Token
    | Embedding
    | Score
    | ImageProgress
    | ImagePreview
    | ImageMade
    | Finished
)


class Failed(TypedDict):
    """What `Generation.poll` gives where iterating would raise an `ExoError`."""

    type: Literal["failed"]
    kind: str
    message: str
    param: str | None


class Downloading(TypedDict):
    """Sizes are bytes."""

    type: Literal["downloading"]
    downloaded: int
    total: int


class DownloadFailed(TypedDict):
    type: Literal["failed"]
    message: str


class DownloadEnded(TypedDict):
    type: Literal["completed", "cancelled"]


PullProgress = Downloading | DownloadFailed | DownloadEnded


class ModelCopy(TypedDict):
    node_id: str
    path: str
    bytes: int
    #: Deleting the model leaves it.
    read_only: bool
    #: Deleting the model removes only exo's link to it.
    linked: bool
    #: The Hub's commit, if exo downloaded it.
    revision: str | None
    downloading: bool
    #: An earlier copy is the same folder, as another node sees it.
    shared: bool


class ModelFiles(TypedDict):
    model_id: str
    copies: list[ModelCopy]
    #: Those that deleting the files stops.
    instances: list[str]


class UpgradedNode(TypedDict):
    node_id: str
    #: Where your files are that the new revision has displaced.
    set_aside: list[str]


class Upgraded(TypedDict):
    model_id: str
    #: The commit.
    revision: str
    pin: str | None
    #: Those whose files have changed; none if the model was up to date.
    nodes: list[UpgradedNode]
    #: Those that load again.
    instances: list[str]


class InstanceSummary(TypedDict):
    id: str
    model: str
    #: Empty while the instance waits for nodes.
    nodes: list[str]
    #: "downloading", "loading", "ready", "generating", "waiting: REASON" or "failed: MESSAGE".
    status: str


class InstanceListing(InstanceSummary):
    #: What its ranks reserve, and the part of that on GPUs. None while it waits.
    memory_bytes: int | None
    gpu_memory_bytes: int | None
    #: None for an image model.
    context_length: int | None
    on_demand: bool
    #: When it is unloaded unless it is used again, in RFC 3339.
    expires_at: str | None


class Memory(TypedDict):
    total: int
    available: int


class SchedulerStats(TypedDict):
    """One instance's state, and its totals since it was loaded."""

    model: str
    instance_id: str
    num_running: int
    num_waiting: int
    #: The cache memory of the rank where it is fullest, and the two uses of it.
    capacity_bytes: int
    running_bytes: int
    prefix_cache_bytes: int
    queried_tokens: int
    memory_hit_tokens: int
    disk_hit_tokens: int
    linked_hit_tokens: int
    preemptions: int
    drafts: int
    draft_tokens: int
    accepted_tokens: int
    overlapped_runs: int
    void_runs: int


class HistoryEntry(TypedDict):
    """An item of `Node.history()`."""

    #: In RFC 3339.
    time: str
    level: Literal["info", "warning"]
    kind: str
    message: str


class WarningDetail(TypedDict):
    """An item of `warning_details` in `Node.cluster()`."""

    kind: str
    #: The node's id, the peer's address or the instance's id, for the kinds that concern one.
    subject: str | None
    message: str
