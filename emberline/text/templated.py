"""Sorts a reply by the checkpoint's own `response_template`, with transformers' parser."""

from collections.abc import Callable
from functools import partial
from typing import Any

from emberline.protocol.deltas import Delta
from emberline.text.reply_parser import Markup
from emberline.text.tool_formats import as_call, as_tools

Events = list[dict[str, Any]]

_THOUGHTS = ("thinking", "reasoning_content")


class TemplateReader:
    """From a call that cannot be read, or that names no function on offer, the rest is answer."""

    def __init__(self, markup: Markup) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._markup = markup
        self._parser = ResponseParser(
            markup.template or {}, markup.prompt_tail, tools=as_tools(markup.functions)
        )
        self._unsorted = ""
        self._begun: set[str] = set()
        self._has_given_up = self._has_called = self.is_thinking = False

    def read(self, delta: Delta) -> Delta:
        text, delta.text = delta.text, ""
        for letter in text:  # one at a time, so that a failure takes nothing else with it
            self._unsorted += letter
            self._attempt(partial(self._parser.feed, letter), delta)
        if delta.finish_reason:
            self._attempt(lambda: self._parser.finalize()[1], delta)
        if self._has_called and (delta.finish_reason == "stop" or self._markup.one_call):
            delta.finish_reason = "tool_calls"
        return delta

    def _attempt(self, parse: Callable[[], Events], delta: Delta) -> None:
        if self._has_called and self._markup.one_call:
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
        if not {call.name for call in calls} <= {function.name for function in self._markup.functions}:
            raise ValueError("no such function")
        delta.calls = (delta.calls + calls)[: 1 if self._markup.one_call else None]
        self._has_called, self._unsorted = bool(delta.calls) or self._has_called, ""
