"""One choice of a reply, from the engine's tokens to deltas."""

from collections.abc import Iterable, Sequence

from emberline.protocol.deltas import Delta, FinishReason
from emberline.text.detokenizer import Decode, Detokenizer
from emberline.text.reply_parser import Markup, MarkupReader
from emberline.text.stops import StopFilter
from emberline.text.templated import TemplateReader


class ChoiceText:
    def __init__(
        self,
        index: int,
        decode: Decode,
        prompt: Sequence[int],
        stops: Iterable[str],
        markup: Markup | None = None,
    ) -> None:
        self._index = index
        self._detokenizer = Detokenizer(decode, prompt)
        self._filter = StopFilter(stops)
        self._reader = (
            TemplateReader(markup) if markup and markup.template else MarkupReader(markup or Markup())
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
