"""The messages of a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import PlainSerializer, PlainValidator, model_validator

from emberline.protocol.base import RequestModel, Text, whole_unicode

Parts = list[dict[str, Any]]


def _read_content(content: object) -> str | Parts:
    """Parts remain only where there is an image among them."""
    if isinstance(content, str):
        return whole_unicode(content)
    if not isinstance(content, list):
        raise ValueError("give a string or a list of parts")
    parts = list(map(_read_part, content))
    return parts if any(part["type"] != "text" for part in parts) else _text_of(parts)


def _read_part(part: object) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": whole_unicode(text)}
        case {"type": "image_url", "image_url": {"url": str(url), **rest}}:
            return _image_part(url, rest.get("detail"))
        case {"type": "image_url", "image_url": str(url)}:
            return _image_part(url, None)
        case {"type": str(kind)} if kind not in ("text", "refusal", "image_url"):
            raise ValueError(f"content parts of type {kind!r} are not supported")
    raise ValueError(
        'a part must be {"type": "text", "text": ...} or {"type": "image_url", "image_url": ...}'
    )


def _image_part(url: str, detail: object) -> dict[str, Any]:
    if not url.startswith("data:"):
        raise ValueError("an image must be a data: URL, since this server fetches nothing")
    if detail not in (None, "auto", "low", "high", "original"):
        raise ValueError("an image's detail must be auto, low, high or original")
    image = {"url": whole_unicode(url)} | ({"detail": detail} if detail else {})
    return {"type": "image_url", "image_url": image}


def _text_of(parts: Parts) -> str:
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


Content = Annotated[
    str | Parts,
    PlainValidator(_read_content, json_schema_input_type=str | Parts),
    PlainSerializer(lambda content: content),
]


class FunctionCall(RequestModel):
    name: Text
    arguments: Text = "{}"


class ToolCall(RequestModel):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: Text | None = None
    refusal: Text | None = None
    reasoning_content: Text | None = None
    tool_calls: list[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: Text | None = None

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        return (
            _text_of(self.content) if isinstance(self.content, list) else self.content or self.refusal or ""
        )

    @property
    def image_urls(self) -> list[str]:
        parts = self.content if isinstance(self.content, list) else []
        return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]

    @property
    def calls(self) -> list[ToolCall]:
        """The calls that this turn made, in either spelling."""
        return [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls
