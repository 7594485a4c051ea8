"""The messages of a chat request."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from emberline.protocol.base import RequestModel, Text


class FunctionCall(RequestModel):
    name: Text
    arguments: Text = "{}"


class ToolCall(RequestModel):
    id: Text | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(RequestModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Text | None = None
    name: Text | None = None
    refusal: Text | None = None
    tool_calls: list[ToolCall] = []
    function_call: FunctionCall | None = None
    tool_call_id: Text | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]] | None)
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def calls(self) -> list[ToolCall]:
        """The calls that this turn made, in either spelling."""
        return [ToolCall(function=self.function_call)] if self.function_call else self.tool_calls


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            raise ValueError(f"content parts of type {kind!r} are not supported")
    raise ValueError('a content part must look like {"type": "text", "text": "..."}')
