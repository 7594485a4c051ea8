"""What the requests for a model have in common."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PlainValidator, model_validator

from emberline.protocol.base import RequestModel, Text, whole_unicode
from emberline.protocol.errors import InvalidRequest

MAX_INPUTS = 2048

Prompt = str | list[int]


class ModelRequest(RequestModel):
    path: ClassVar[str]
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    """Fields that would change the answer and are not honoured, with the values that ask for nothing."""

    model: Text | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name, idle in cls.unsupported.items():
                if _look_up(data, name) not in (None, *idle):
                    raise unsupported(name, "is not supported by this server")
        return data


class BackendRequest(ModelRequest):
    """One that backends answer. The other kinds are translated into these."""

    smallest: ClassVar[dict[str, Any]]

    @classmethod
    def harmless(cls) -> Self:
        return cls.parse(cls.smallest)


def unsupported(param: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"'{param}' {why}.", param=param, code="unsupported_parameter")


def invalid(param: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"Invalid value for '{param}': {why}.", param=param, code="invalid_value")


def _look_up(value: object, path: str) -> object:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def too_long(param: str, size: str, context_length: int) -> InvalidRequest:
    """LangChain knows the case by the words of the first sentence, and LiteLLM by those of the second."""
    message = (
        f"The prompt is too long. This model's maximum context length is {context_length} tokens. "
        f"However, your '{param}' resulted in {size}."
    )
    return InvalidRequest(message, param=param, code="context_length_exceeded")


def _as_prompts(value: object) -> list[Prompt]:
    prompts = [value] if _is_prompt(value) else value
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise ValueError("give a string, strings, token ids, or lists of token ids")
    if len(prompts) > MAX_INPUTS:
        raise ValueError(f"a request holds at most {MAX_INPUTS}")
    return [whole_unicode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]


def _is_prompt(value: object) -> bool:
    is_ids = isinstance(value, list) and bool(value) and all(type(id) is int and id >= 0 for id in value)
    return is_ids or isinstance(value, str)


TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Prompts = Annotated[
    list[Prompt], PlainValidator(_as_prompts, json_schema_input_type=str | TokenIds | list[str | TokenIds])
]
