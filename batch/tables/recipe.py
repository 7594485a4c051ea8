"""`Recipe` adds a file's options to each request, under the names that the request's endpoint uses.

`Template` parses a prompt template such as "Summarise: {text}" and fills it from a row.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from emberline.protocol.generation import Choices, JsonObject

Fields = dict[str, Any]

_STRUCTURES = ("response_format", "structured_outputs", "guided_json", "guided_choice", "guided_regex")

BRACE_ADVICE = "For a literal brace, write {{ or }}."

_TOKEN = re.compile(
    r"""
      (?P<json>   \{ (?=\s*["']) )
    | \{ (?P<column> \s*+ [^{}]++ ) \}
    | \{\{ | \{\s*\} | [{}] | [^{}]+
    """,
    re.VERBOSE,
)


class Recipe(BaseModel):
    """The options for turning rows into requests. A value that a row sets itself takes precedence."""

    model_config = ConfigDict(frozen=True)

    template: str | None = None
    system: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    json_schema: JsonObject | None = None
    choices: Choices | None = None

    @model_validator(mode="after")
    def _allow_one_structure(self) -> Self:
        if self.json_schema is not None and self.choices:
            raise ValueError("give a schema or choices, and not both")
        return self

    @property
    def reply_fields(self) -> list[str]:
        properties = (self.json_schema or {}).get("properties")
        return list(properties) if isinstance(properties, dict) else []

    def objection_to(self, request: Fields) -> str | None:
        if request.get("url") in ("/inference", "/v1/embeddings") and self._structure():
            return f"calls {request['url']}, which takes no schema and no choices"
        return None

    def apply(self, request: Fields) -> Fields:
        body, url = request.get("body"), request.get("url")
        if not isinstance(body, dict):
            return request
        if url == "/inference":
            body = _filled_within(
                body, "parameters", max_tokens=self.max_tokens, temperature=self.temperature
            )
        elif url == "/v1/responses":
            body = self._for_response(body)
        elif "messages" in body or "prompt" in body:
            body = self._for_completion(body)
        return request | {"body": body}

    def _for_completion(self, body: Fields) -> Fields:
        if isinstance(body.get("messages"), list):
            body = body | {"messages": with_system(body["messages"], self.system)}
        limit = self.max_tokens if body.get("max_completion_tokens") is None else None
        structure = {} if _has_structure(body) else self._structure()
        return _filled(body, max_tokens=limit, temperature=self.temperature, **structure)

    def _for_response(self, body: Fields) -> Fields:
        body = _filled(
            body,
            instructions=self.system or None,
            max_output_tokens=self.max_tokens,
            temperature=self.temperature,
        )
        if _has_structure(body):
            return body
        if self.json_schema is None:
            return _filled(body, **self._structure())
        return _filled_within(body, "text", format={"type": "json_schema", **self._named_schema()})

    def _structure(self) -> Fields:
        if self.json_schema is not None:
            return {"response_format": {"type": "json_schema", "json_schema": self._named_schema()}}
        return {"structured_outputs": {"choice": self.choices}} if self.choices else {}

    def _named_schema(self) -> Fields:
        return {"name": "reply", "schema": self.json_schema}


def with_system(messages: list[Any], system: object) -> list[Any]:
    if not (messages and system and isinstance(system, str)):
        return messages
    if any(isinstance(item, dict) and item.get("role") in ("system", "developer") for item in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _has_structure(body: Fields) -> bool:
    has_format = isinstance(text := body.get("text"), dict) and text.get("format") is not None
    return has_format or any(body.get(name) is not None for name in _STRUCTURES)


def _filled(body: Fields, **defaults: object) -> Fields:
    return body | {
        name: value for name, value in defaults.items() if value is not None and body.get(name) is None
    }


def _filled_within(body: Fields, key: str, **defaults: object) -> Fields:
    inner = body.get(key) or {}
    return (
        body | {key: filled} if isinstance(inner, dict) and (filled := _filled(inner, **defaults)) else body
    )


@dataclass(frozen=True)
class Template:
    """A parsed template. "Say {word}!" has the `texts` ("Say ", "!") and the `columns` ("word",)."""

    texts: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, template: str) -> Self:
        """Raises ValueError for a stray brace, or if no column is named.

        A brace followed by a quote, as in {"a": 1}, opens a JSON example, whose braces need no doubling.
        """
        texts: list[list[str]] = [[]]
        columns = []
        position = json_depth = 0
        while match := _TOKEN.match(template, position):
            token, position = match[0], match.end()
            if match["column"]:
                columns.append(match["column"].strip())
                texts.append([])
                continue
            if match["json"]:
                json_depth += 1
            elif token == "}" and json_depth:
                json_depth -= 1
            elif token == "}" and template.startswith("}", position):
                position += 1
            elif token == "{{":
                token = "{"
            elif token in ("{", "}") or (token.startswith("{") and not json_depth):
                where = f"at character {match.start() + 1}"
                raise ValueError(f"The template has a stray {token} {where}. {BRACE_ADVICE}")
            texts[-1].append(token)
        if not columns:
            raise ValueError("The template names no column, so every row would be the same. Add a {column}.")
        return cls(tuple(map("".join, texts)), tuple(columns))

    def filled_length(self, values: Mapping[str, str]) -> int:
        return sum(map(len, self.texts)) + sum(len(values[column]) for column in self.columns)

    def fill(self, values: Mapping[str, str]) -> str:
        """Builds the prompt. `values` maps each name in `columns` to its text."""
        cells = [values[column] for column in self.columns]
        return "".join(text + cell for text, cell in zip(self.texts, [*cells, ""], strict=True))
