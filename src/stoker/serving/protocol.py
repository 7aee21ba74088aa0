"""The requests of OpenAI's API as far as stoker can honour them, and its form of errors. Any other field is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import Response

MOST_ANSWERS = 64
MOST_TEXTS = 2048
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """Ends one request with this status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return json_response(self.body, self.status, headers)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can also spell half of a character that a model has put into a call."""
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


class Part(BaseModel):
    """A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    only_as: ClassVar[dict[str, Any]] = {}
    """Fields that are accepted with the one value at which they have no effect."""

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in (None, cls.only_as.get(name))}


class Body(Part):
    model: str = ""
    """Any name will do, as the server has one model."""
    user: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))[:200]
            if first["type"] == "extra_forbidden":
                raise ApiError(
                    400, f"{param} is not supported. Leave it out.", "unsupported_parameter", param
                ) from error
            cause = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'The body'}: {cause}.", param=param or None) from error


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("send texts, not token ids. In LangChain's embeddings, set check_embedding_ctx_length=False")
    return _as_list(value)


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(
        isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str for part in content
    ):
        raise ValueError('only parts such as {"type": "text", "text": "Hi"} are supported')
    return "".join(part["text"] for part in content)


Texts = Annotated[list[str], BeforeValidator(_as_texts), Field(min_length=1, max_length=MOST_TEXTS)]


class CalledFunction(Part):
    model_config = ConfigDict(extra="ignore")  # Clients send back what they have added to an answer.

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Part):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Part):
    only_as = {"annotations": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined_parts)] = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    parsed: Any = None
    """The `openai` package's copy of the content."""
    provider_specific_fields: Any = None
    """LiteLLM adds it to an answer."""


class Function(Part):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool = True
    """A schema is enforced either way."""


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(Part):
    only_as = {"include_obfuscation": False}

    include_usage: bool = False


class GenerationBody(Body):
    only_as: ClassVar[dict[str, Any]] = {"presence_penalty": 0, "logit_bias": {}}

    max_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: Annotated[float | None, Field(ge=0, le=100)] = None
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    top_k: Annotated[int, Field(ge=0)] = 0
    frequency_penalty: Annotated[float, Field(ge=0, le=2)] = 0
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_as_list), Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")


class ChatBody(GenerationBody):
    only_as = GenerationBody.only_as | {
        "top_logprobs": 0,
        "store": False,
        "modalities": ["text"],
        "service_tier": "auto",
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=MOST_TEXTS)]
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    metadata: dict[str, Any] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""


class CompletionBody(GenerationBody):
    only_as = GenerationBody.only_as | {"echo": False, "best_of": 1, "suffix": ""}

    prompt: Texts


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: Literal["query", "document"] | None = None


class PredictionBody(Body):
    inputs: Texts
