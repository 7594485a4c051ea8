"""One choice of a reply, from the engine's tokens to deltas."""

from collections.abc import Callable, Iterable, Sequence

from emberline.protocol.deltas import Delta, FinishReason
from emberline.text.reply_parser import ReplyFormat, ReplyParser, ResponseTemplateParser

Decode = Callable[[list[int]], str]

_UNFINISHED = "\ufffd"
_PROMPT_CONTEXT = 6
_MOST_PENDING = 32  # bounds the work when a model writes nothing but broken bytes


class Detokenizer:
    """Decodes new tokens behind the ones before them, since a token's leading space depends on those."""

    def __init__(self, decode: Decode, prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.pending_text()
        if text.endswith(_UNFINISHED) and len(self._pending) < _MOST_PENDING:
            return ""
        if text:
            self._context = self._pending
        self._pending = []
        return text

    def pending_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        # One broken byte makes SentencePiece spoil its whole run of bytes, the context's included.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)


class StopFilter:
    """Passes text on, but holds back any tail that might yet grow into a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        text = self._held + piece
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            # The stop that ends first wins, so that the cut does not depend on how tokens split the text.
            _, start = min(matches)
            self.stopped, self._held = True, ""
            return text[:start]
        safe = next((at for at in range(len(text)) if self._might_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _might_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)


class ChoiceText:
    def __init__(
        self,
        index: int,
        decode: Decode,
        prompt: Sequence[int],
        stops: Iterable[str],
        reply_format: ReplyFormat | None = None,
    ) -> None:
        self._index = index
        self._detokenizer = Detokenizer(decode, prompt)
        self._filter = StopFilter(stops)
        self._reader = (
            ResponseTemplateParser(reply_format)
            if reply_format and reply_format.template
            else ReplyParser(reply_format or ReplyFormat())
        )
        self.reasoning_tokens = 0

    def push(self, token: int, finish_reason: FinishReason | None) -> Delta:
        """`finish_reason` is the engine's: "stop" marks an end-of-sequence token, which is not text."""
        text = "" if finish_reason == "stop" else self._detokenizer.push(token)
        if finish_reason:
            text += self._detokenizer.pending_text()
        text = self._filter.push(text)
        if self._filter.stopped:
            finish_reason = "stop"
        elif finish_reason:
            text += self._filter.flush()
        self.reasoning_tokens += self._reader.is_thinking
        return self._reader.read(Delta(self._index, text, finish_reason))
