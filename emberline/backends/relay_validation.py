"""Checks what another server says, once, so that all that follows can trust it.

Only the fields that Emberline reads are described. The others pass as they came.
"""

import json
import math
from typing import Annotated, Any, Generic, NotRequired, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from emberline.protocol.base import BackendRequest, Json, token_count
from emberline.protocol.chat import ChatRequest
from emberline.protocol.completions import CompletionRequest
from emberline.protocol.embeddings import EmbeddingRequest
from emberline.protocol.errors import explain

C = TypeVar("C")

_MOST_DEPTH = 64
_IMPOSSIBLE = -9999.0  # OpenAI's logprob for a token that has no chance


def load(data: bytes) -> Any:
    """JSON that can be stored and sent on. Raises `ValueError`."""
    try:
        return _writable(json.loads(data), _MOST_DEPTH)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def inspect(body: Any, request: BackendRequest) -> Json:
    """A reply to the request, or a chunk of one, with its counts made whole. Raises `ValueError`."""
    try:
        reply: Json = _in_order_of(body, _SHAPES[request.path, request.stream].validate_python(body))
    except ValidationError as error:
        raise ValueError(": ".join(filter(None, explain(error.errors())))) from None
    if isinstance(request, EmbeddingRequest) and len(reply["data"]) != len(request.input):
        raise ValueError(f"{len(reply['data'])} embeddings for {len(request.input)} inputs")
    if "usage" in reply:
        reply["usage"] = _counted(reply["usage"])
    return reply


def _in_order_of(given: Any, checked: Any) -> Any:
    """Validation moves the fields that it knows to the front."""
    match given, checked:
        case dict(), dict():
            return {name: _in_order_of(given.get(name), checked[name]) for name in given | checked}
        case [dict(), *_], list():
            return list(map(_in_order_of, given, checked))
    return checked


def _writable(value: Any, depth: int) -> Any:
    match value:
        case float() if not math.isfinite(value):
            if value == -math.inf:
                return _IMPOSSIBLE
            raise ValueError(f"{value} is not a number")
        case str():  # half of a surrogate pair is what some servers make of an emoji that was cut
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case list() | dict() if not depth:
            raise RecursionError
        case list():
            return [_writable(item, depth - 1) for item in value]
        case dict():
            return {_writable(name, depth): _writable(item, depth - 1) for name, item in value.items()}
    return value


def _counted(usage: Any) -> Json | None:
    if not isinstance(usage, dict):
        return None
    return {
        name: _counted(value) if name.endswith("_details") else _count(name, value)
        for name, value in usage.items()
    }


def _count(name: str, value: Any) -> Any:
    return token_count(value) if name.endswith("_tokens") else value


def _joined(content: Any) -> Any:
    """Some servers give a list of parts."""
    if not isinstance(content, list):
        return content
    return "".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)


def _serialised(arguments: Any) -> Any:
    """Some servers give an object."""
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


@with_config(ConfigDict(extra="allow"))
class _Open(TypedDict):
    pass


class _Function(_Open, total=False):
    name: str | None
    arguments: Annotated[str | None, BeforeValidator(_serialised)]


class _Call(_Open, total=False):
    id: str | None
    function: _Function | None


class _Said(_Open, total=False):
    content: Annotated[str | None, BeforeValidator(_joined)]
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[_Call] | None


class _Logprobs(_Open, total=False):
    content: list[Json] | None


class _Choice(_Open):
    index: Annotated[int, Field(default=0)]
    finish_reason: Annotated[str | None, Field(default=None)]
    logprobs: NotRequired[_Logprobs | None]


class _Message(_Choice):
    message: _Said


class _Delta(_Choice):
    delta: Annotated[_Said, BeforeValidator(lambda given: given or {}), Field(default_factory=dict)]


class _Text(_Choice):
    text: str


class _TextDelta(_Choice):
    text: Annotated[str, BeforeValidator(lambda text: text or ""), Field(default="")]


class _Embedding(_Open):
    embedding: list[float] | str


class _Embeddings(_Open):
    data: list[_Embedding]


class _Whole(_Open, Generic[C]):
    choices: Annotated[list[C], Field(min_length=1)]


class _Chunk(_Open, Generic[C]):
    # The last may hold nothing but the usage.
    choices: Annotated[list[C], BeforeValidator(lambda given: given or []), Field(default_factory=list)]


_SHAPES: dict[tuple[str, bool], TypeAdapter[Any]] = {  # by path, and by whether it is streamed
    (ChatRequest.path, False): TypeAdapter(_Whole[_Message]),
    (ChatRequest.path, True): TypeAdapter(_Chunk[_Delta]),
    (CompletionRequest.path, False): TypeAdapter(_Whole[_Text]),
    (CompletionRequest.path, True): TypeAdapter(_Chunk[_TextDelta]),
    (EmbeddingRequest.path, False): TypeAdapter(_Embeddings),
}
