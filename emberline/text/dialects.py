"""How model families mark their thinking and their tool calls."""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from emberline.protocol.events import Call
from emberline.protocol.structure import Function

THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]"}


@dataclass(frozen=True)
class Dialect:
    opener: str
    closer: str | None = None  # None: the calls run to the end of the reply
    bare: bool = False  # a reply may also be nothing but calls in JSON

    @property
    def markers(self) -> list[str]:
        return [self.opener, *filter(None, [self.closer]), "[ARGS]", "[CALL_ID]"]


HERMES = Dialect("<tool_call>", "</tool_call>")
LLAMA = Dialect("<|python_tag|>", bare=True)
MISTRAL = Dialect("[TOOL_CALLS]")

_SEPARATORS = re.compile(r"[\s;,]*(?:\[TOOL_CALLS\])?\s*")
_MISTRAL_NAME = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_DECODER = json.JSONDecoder(parse_constant=int)  # int("NaN") raises, as it should
# Qwen3-Coder and Qwen3.5 write tags between Hermes' markers. The types come from the tool's schema.
_TAGGED = {
    "start_anchor": "<tool_call>",
    "fields": {
        "calls": {
            "open_pattern": r"<function=(?P<name>[^>\n]+)>",
            "close": "</function>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


def dialect_of(template: str) -> Dialect:
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA if "ipython" in template and HERMES.opener not in template else HERMES


def read_calls(text: str, functions: list[Function]) -> list[Call]:
    """Empty unless all of the text is calls to these functions."""
    try:
        found = _tagged(text, functions) if text.lstrip().startswith("<function=") else list(_in_json(text))
        calls = list(map(as_call, found))
    except (ValueError, TypeError, RecursionError):
        return []
    return calls if {call.name for call in calls} <= {function.name for function in functions} else []


def as_call(value: object) -> Call:
    match value:
        case {"function": dict(function)}:
            return as_call(function)
        case {"name": str(name), **rest}:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                # Half a surrogate pair can only stay an escape.
                return Call(
                    f"call_{secrets.token_hex(12)}", name, text.encode(errors="backslashreplace").decode()
                )
    raise ValueError("not a call")


def as_tools(functions: list[Function]) -> list[Any]:
    return [
        {"type": "function", "function": function.model_dump(exclude_none=True, exclude={"strict"})}
        for function in functions
    ]


def _in_json(text: str) -> Iterator[object]:
    at = 0
    while (gap := _SEPARATORS.match(text, at)) and gap.end() < len(text):
        named = _MISTRAL_NAME.match(text, gap.end())
        value, at = _DECODER.raw_decode(text, (named or gap).end())
        if named:
            yield {"name": named[1], "arguments": value}
        else:
            yield from value if isinstance(value, list) else [value]


def _tagged(text: str, functions: list[Function]) -> list[object]:
    from transformers.utils.chat_parsing import parse_response

    if not text.rstrip().endswith("</function>"):
        raise ValueError("cut short")
    return list(parse_response(text, _TAGGED, prefix="", tools=as_tools(functions)).get("calls", []))
