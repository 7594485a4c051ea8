"""A result row as cells of a table, whichever endpoint answered."""

import json
from typing import Any, NamedTuple

from batch.tables.jsonl import parse_object
from batch.tables.rows import Row

Json = dict[str, Any]


class Answer(NamedTuple):
    response: str | None = None
    finish_reason: str | None = None
    error: str | None = None

    def cells(self, fields: list[str]) -> list[Any]:
        """Its own, and these fields of the response, which are empty unless that is a whole JSON object."""
        parsed = parse_object(self.response, line=1) if fields and self.response else None
        return [*self, *(parsed.fields.get(name) if isinstance(parsed, Row) else None for name in fields)]


def answer_of(result: Json) -> Answer:
    body = result["response"]["body"] if result["response"] else result
    try:
        return _read(body)
    except (LookupError, TypeError, AttributeError):  # the first release stored whatever an upstream said
        return Answer(error=f"The reply holds no answer: {json.dumps(body)[:200]}")


def _read(body: Json) -> Answer:
    if body.get("error"):
        return Answer(error=str(body["error"]["message"]))
    if "choices" in body:
        reason = body["choices"][0].get("finish_reason")
        return Answer(_cell([_said(choice) for choice in body["choices"]]), _cell([reason]))
    if "result" in body:
        return Answer(_cell([body["result"]]))
    if "output" in body:
        reason = (body.get("incomplete_details") or {}).get("reason") or body["status"]
        return Answer(_cell([_output(body["output"])]), _cell([reason]))
    return Answer(_cell([item["embedding"] for item in body["data"]]))


def _said(choice: Json) -> Any:
    if message := choice.get("message"):
        return message.get("tool_calls") or message.get("function_call") or message["content"]
    return choice["text"]


def _output(items: list[Json]) -> Any:
    calls = [item for item in items if item["type"] == "function_call"]
    parts = (part for item in items if item["type"] == "message" for part in item["content"])
    return calls or "".join(part.get("text", "") for part in parts)


def _cell(values: list[Any]) -> str | None:
    """One text stays as it is. Several, or anything else, are written as JSON."""
    value = values if len(values) > 1 else values[0]
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
