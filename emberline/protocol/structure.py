"""The shapes that a reply can be held to, and the tools that it can call."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from emberline.protocol.base import RequestModel, Text, whole_unicode

MAX_SCHEMA_CHARACTERS = 200_000
MAX_CHOICES_CHARACTERS = 1_000_000
MAX_TOOLS = 128


def _bounded(value: Any, most: int = MAX_SCHEMA_CHARACTERS) -> Any:
    text = whole_unicode(json.dumps(value, ensure_ascii=False, allow_nan=False))
    if len(text) > most:
        raise ValueError(f"it is longer than {most:,} characters")
    return value


JsonValue = Annotated[Any, AfterValidator(_bounded)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_bounded)]
Regex = Annotated[Text, Field(max_length=MAX_SCHEMA_CHARACTERS)]
Choices = Annotated[
    list[Text], Field(min_length=1), AfterValidator(lambda value: _bounded(value, MAX_CHOICES_CHARACTERS))
]


class NamedSchema(RequestModel):
    name: Text = "reply"
    description: Text | None = None
    schema_: JsonObject = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a 'json_schema'")
        return self

    @property
    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Structure(RequestModel, extra="forbid"):
    """vLLM's spelling, so that a relay can pass it on."""

    json_: JsonObject | None = Field(None, alias="json")
    choice: Choices | None = None
    regex: Regex | None = None

    @model_validator(mode="after")
    def _require_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of 'json', 'choice' and 'regex'")
        return self


class Function(RequestModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


class NamedFunction(RequestModel):
    name: Text


class NamedTool(RequestModel):
    type: Literal["function"]
    function: NamedFunction
