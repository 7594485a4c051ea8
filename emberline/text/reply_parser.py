"""Streaming parsers that split a chat model's output into reasoning, answer and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from emberline.protocol.deltas import Delta
from emberline.protocol.generation import Function
from emberline.text.tool_formats import HERMES, THINKING, ToolFormat, as_call, as_tools, read_calls

_BARE_STARTS = ('{"name"', '{"type": "function"')

Events = list[dict[str, Any]]

_THOUGHTS = ("thinking", "reasoning_content")


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in the replies to one request."""

    thinking_until: str | None = None  # the end marker, if the prompt has already opened the reasoning
    may_think: bool = False
    functions: list[Function] = field(default_factory=list)
    # None when a grammar constrains the reply, since a marker inside one of its strings is ordinary text.
    tool_format: ToolFormat | None = HERMES
    one_call: bool = False
    template: dict[str, Any] | None = None  # the checkpoint's `response_template`; takes precedence
    prompt_tail: str = ""

    @property
    def bare_starts(self) -> tuple[str, ...]:
        """The ways a reply can start if it consists only of tool calls, with no marker."""
        if self.tool_format is None:
            return tuple(f'{{"name": "{function.name}", "arguments": ' for function in self.functions)
        return _BARE_STARTS if self.functions and self.tool_format.bare else ()


class ReplyParser:
    """Holds back text that may be the start of a marker. A call that does not parse becomes answer text."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply_format = reply_format
        self._text = ""
        self._thought_end = reply_format.thinking_until
        self._state: Callable[[Delta, bool], bool] = self._thinking if self._thought_end else self._starting
        self._trim = bool(self._thought_end)  # whitespace after a marker is dropped with it
        self._opener = ""
        self._calls = 0

    @property
    def is_thinking(self) -> bool:
        return self._thought_end is not None

    def read(self, delta: Delta) -> Delta:
        self._text += delta.text
        delta.text = ""
        while self._state(delta, delta.finish_reason is not None):
            pass
        if self._calls and (delta.finish_reason == "stop" or self._reply_format.one_call):
            delta.finish_reason = "tool_calls"
        return delta

    # Each state method moves what it can from the held text into the delta, and returns True to continue.

    def _starting(self, delta: Delta, is_last: bool) -> bool:
        reply_format, start = self._reply_format, self._text.lstrip()
        thoughts = list(THINKING) if reply_format.may_think else []
        bare = reply_format.bare_starts
        if opener := next((each for each in thoughts if start.startswith(each)), None):
            self._text, self._thought_end, self._trim = start.removeprefix(opener), THINKING[opener], True
            self._state = self._thinking
        elif start.startswith(bare):
            self._state = self._calling
        elif is_last or not any(each.startswith(start) for each in [*thoughts, *bare]):
            self._state = self._answering
        return self._state != self._starting

    def _thinking(self, delta: Delta, is_last: bool) -> bool:
        thought, has_ended = self._take_until(self._thought_end, is_last)
        delta.reasoning += thought
        if has_ended:
            self._state, self._thought_end = self._starting, None
        return has_ended

    def _answering(self, delta: Delta, is_last: bool) -> bool:
        tool_format = self._reply_format.tool_format
        answer, has_ended = self._take_until(
            tool_format.opener if tool_format and self._reply_format.functions else None, is_last
        )
        delta.text += answer
        if has_ended and tool_format:
            self._state, self._opener = self._calling, tool_format.opener
        return has_ended

    def _calling(self, delta: Delta, is_last: bool) -> bool:
        reply_format = self._reply_format
        closer = reply_format.tool_format.closer if reply_format.tool_format and self._opener else None
        body, closed, rest = self._text.partition(closer) if closer else (self._text, "", "")
        if not (closed or is_last):
            return False
        calls, unread = read_calls(body, reply_format.functions)
        is_cut = delta.finish_reason == "length" and not closed
        if not calls or (unread and not is_cut):
            calls, unread = [], self._opener + body + closed
        elif reply_format.one_call:
            calls, unread = calls[:1], ""
        delta.calls += calls
        delta.text += unread
        self._calls += len(calls)
        self._state, self._text, self._trim = self._answering, rest, bool(calls)
        return not (calls and reply_format.one_call)

    def _take_until(self, marker: str | None, is_last: bool) -> tuple[str, bool]:
        text = self._text.lstrip() if self._trim else self._text
        if marker and marker in text:
            before, _, self._text = text.partition(marker)
            self._trim = True
            return before.rstrip(), True
        safe = len(text) if is_last or not marker else _safe_length(text, marker)
        self._text, self._trim = text[safe:], self._trim and not safe
        return text[:safe], False


def _safe_length(text: str, marker: str) -> int:
    """How much text is safe to emit: all but a partial marker at its end and the whitespace before that."""
    starts = range(max(0, len(text) - len(marker)), len(text) + 1)
    return len(text[: next(at for at in starts if marker.startswith(text[at:]))].rstrip())


class ResponseTemplateParser:
    """Parses a reply by the checkpoint's own `response_template`, with transformers' parser.

    If a call does not parse, or names a function that was not offered, it and the rest become answer text.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._reply_format = reply_format
        self._parser = ResponseParser(
            reply_format.template or {}, reply_format.prompt_tail, tools=as_tools(reply_format.functions)
        )
        self._unsorted = ""
        self._begun: set[str] = set()
        self._has_given_up = self._has_called = self.is_thinking = False

    def read(self, delta: Delta) -> Delta:
        text, delta.text = delta.text, ""
        for letter in text:  # one character at a time, so that a parse error loses no earlier output
            self._unsorted += letter
            self._attempt(partial(self._parser.feed, letter), delta)
        if delta.finish_reason:
            self._attempt(lambda: self._parser.finalize()[1], delta)
        if self._has_called and (delta.finish_reason == "stop" or self._reply_format.one_call):
            delta.finish_reason = "tool_calls"
        return delta

    def _attempt(self, parse: Callable[[], Events], delta: Delta) -> None:
        if self._has_called and self._reply_format.one_call:
            return  # the first call ends the reply
        try:
            self._sort([] if self._has_given_up else parse(), delta)
        except (ValueError, TypeError, LookupError, RecursionError):
            self._has_given_up = True
        if self._has_given_up:
            delta.text, self._unsorted = delta.text + self._unsorted, ""

    def _sort(self, events: Events, delta: Delta) -> None:
        for event in events:
            field = event["field"]
            self.is_thinking = field in _THOUGHTS and event["type"] != "region_close"
            if field != "tool_calls":
                self._write(field, event.get("text", ""), delta)
            elif event["type"] == "region_close":
                self._call(event["value"], delta)

    def _write(self, field: str, text: str, delta: Delta) -> None:
        if text := text if field in self._begun else text.lstrip():
            self._begun.add(field)
            self._unsorted = ""
            delta.reasoning += text if field in _THOUGHTS else ""
            delta.text += text if field == "content" else ""

    def _call(self, value: object, delta: Delta) -> None:
        calls = list(map(as_call, value if isinstance(value, list) else [value]))
        if not {call.name for call in calls} <= {function.name for function in self._reply_format.functions}:
            raise ValueError("no such function")
        delta.calls = (delta.calls + calls)[: 1 if self._reply_format.one_call else None]
        self._has_called, self._unsorted = bool(delta.calls) or self._has_called, ""
