"""The markers that model families put around reasoning and tool calls, and the parsing of those calls."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from emberline.protocol.deltas import Call
from emberline.protocol.generation import Function

THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]"}


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str | None = None  # None: the calls run to the end of the reply
    bare: bool = False  # whether a reply may also be JSON calls alone, with no opener

    @property
    def markers(self) -> list[str]:
        return [self.opener, *filter(None, [self.closer]), "[ARGS]", "[CALL_ID]"]


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", bare=True)
MISTRAL = ToolFormat("[TOOL_CALLS]")

# Brackets count as separators, so that a truncated list still yields its complete calls.
_SEPARATORS = re.compile(r"(?:\[TOOL_CALLS\]|[\s;,\[\]])*+")
_MISTRAL_NAME = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")
_DECODER = json.JSONDecoder(parse_constant=int)  # rejects NaN and Infinity, because int("NaN") raises
_TAGGED_END = "</function>"
# Qwen3-Coder and Qwen3.5 write XML tags between Hermes' markers. Argument types come from the tool's schema.
_TAGGED = {
    "start_anchor": "<tool_call>",
    "fields": {
        "calls": {
            "open_pattern": r"<function=(?P<name>[^>\n]+)>",
            "close": _TAGGED_END,
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
    },
}


def tool_format_of(template: str) -> ToolFormat:
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA if "ipython" in template and HERMES.opener not in template else HERMES


def read_calls(text: str, functions: list[Function]) -> tuple[list[Call], str]:
    """Parse the calls to `functions` at the start of the text. Returns them and the remaining text."""
    found = _tagged(text, functions) if text.lstrip().startswith("<function=") else _in_json(text)
    names = {function.name for function in functions}
    calls, read = [], 0
    with suppress(ValueError, TypeError, RecursionError):
        for value, end in found:
            if (call := as_call(value)).name not in names:
                break
            calls.append(call)
            read = end
    return calls, text[_past_separators(text, read) :]


def as_call(value: object) -> Call:
    match value:
        case {"function": dict(function)}:
            return as_call(function)
        case {"name": str(name), **rest}:
            arguments = rest.get("arguments", rest.get("parameters", {}))
            arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                # A lone surrogate cannot be encoded as UTF-8, so it stays escaped.
                return Call(
                    f"call_{secrets.token_hex(12)}", name, text.encode(errors="backslashreplace").decode()
                )
    raise ValueError("not a call")


def as_tools(functions: list[Function]) -> list[Any]:
    return [
        {"type": "function", "function": function.model_dump(exclude_none=True, exclude={"strict"})}
        for function in functions
    ]


def _past_separators(text: str, at: int) -> int:
    return gap.end() if (gap := _SEPARATORS.match(text, at)) else at


def _in_json(text: str) -> Iterator[tuple[object, int]]:
    """Yield each call with the offset at which it ends."""
    at = 0
    while (at := _past_separators(text, at)) < len(text):
        named = _MISTRAL_NAME.match(text, at)
        value, at = _DECODER.raw_decode(text, named.end() if named else at)
        yield {"name": named[1], "arguments": value} if named else value, at


def _tagged(text: str, functions: list[Function]) -> Iterator[tuple[object, int]]:
    from transformers.utils.chat_parsing import parse_response

    at, tools = 0, as_tools(functions)
    for piece in text.split(_TAGGED_END)[:-1]:
        at += len(piece + _TAGGED_END)
        for call in parse_response(piece + _TAGGED_END, _TAGGED, prefix="", tools=tools).get("calls", []):
            yield call, at
