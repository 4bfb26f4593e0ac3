"""The body of a chat completion. A field that is not listed here is refused, so none is silently ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from vlmprune.errors import InputError

MOST_VALUES = 500_000  # in one body's JSON, because each takes many times its length once it is parsed
MOST_CHOICES = 128


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_location(given: Any) -> Any:
    return {"url": given} if isinstance(given, str) else given


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class Location(Strict):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ImagePart(Strict):
    type: Literal["image_url"]
    image_url: Annotated[Location, BeforeValidator(_as_location)]


class VideoPart(Strict):
    type: Literal["video_url"]
    video_url: Annotated[Location, BeforeValidator(_as_location)]


class File(Strict):
    file_data: str
    filename: str | None = None


class FilePart(Strict):
    type: Literal["file"]
    file: File


Part = Annotated[TextPart | ImagePart | VideoPart | FilePart, Field(discriminator="type")]
Empty = Annotated[list[Any], Field(max_length=0)]


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(min_length=1, fail_fast=True), BeforeValidator(_as_parts)]
    # Clients send an earlier response back whole. Chat templates leave out names and earlier reasoning.
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None  # the openai client's own copy of the content
    tool_calls: Empty | None = None
    function_call: None = None
    refusal: None = None
    audio: None = None


class Prediction(Strict):
    type: Literal["content"]
    content: Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(Strict):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Annotated[list[StopString], Field(max_length=64), BeforeValidator(_as_list)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    # The fields that vLLM adds.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    # These are taken only with the values that ask for nothing.
    tools: Empty | None = None
    functions: Empty | None = None
    tool_choice: Literal["none", "auto"] | None = None
    function_call: Literal["none", "auto"] | None = None
    modalities: list[Literal["text"]] | None = None
    reasoning_effort: Literal["none"] | None = None
    verbosity: Literal["medium"] | None = None
    audio: None = None
    web_search_options: None = None
    # These cannot change an answer.
    parallel_tool_calls: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    @field_validator("response_format")
    @classmethod
    def _has_its_schema(cls, given: ResponseFormat | None) -> ResponseFormat | None:
        if given is not None and (given.type == "json_schema") != (given.json_schema is not None):
            raise ValueError("json_schema must be given with the type json_schema, and with no other")
        return given


class BadField(InputError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


NEEDS_TOOLS = "this server does not support tools"
PROBLEMS = {
    **dict.fromkeys(("tools", "functions", "tool_choice", "function_call", "tool_calls"), NEEDS_TOOLS),
    "reasoning_effort": 'this server takes only "none". To let a model think, send '
    '"chat_template_kwargs": {"enable_thinking": true}',
}


def read_request(body: bytes | bytearray) -> ChatRequest:
    if sum(map(body.count, b",[{")) > MOST_VALUES:
        raise InputError(f"the body is too long: the limit is {MOST_VALUES:,} commas and brackets")
    try:
        request = ChatRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        if not first["loc"]:
            raise InputError(f"the body must be a JSON object: {first['msg']}") from None
        steps = [x for i, x in enumerate(first["loc"]) if first["loc"][i + 1 : i + 2] != (x,)]  # union tags
        field = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.60}" for x in steps)[1:]
        is_unknown = first["type"] in ("extra_forbidden", "none_required")
        problem = "this server does not support this field" if is_unknown else first["msg"][:300]
        raise BadField(field, PROBLEMS.get(str(steps[-1]), problem)) from None
    if request.top_logprobs and not request.logprobs:
        raise BadField("top_logprobs", "it needs logprobs to be true")
    return request
