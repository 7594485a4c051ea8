"""Text completions: the request and the reply."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from emberline.protocol.base import MAX_INPUTS, Json, Prompts, Text, invalid
from emberline.protocol.deltas import ChoicesReply, Delta, Events, Scored
from emberline.protocol.generation import MAX_TOP_LOGPROBS, GenerationRequest


class CompletionRequest(GenerationRequest):
    path = "/v1/completions"
    minimal_body = {"prompt": "Hi", "max_tokens": 1}

    prompt: Prompts
    suffix: Text = ""
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if len(self.prompt) * self.samples > MAX_INPUTS:
            raise invalid("n", f"prompts times choices must be at most {MAX_INPUTS}")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise invalid("suffix", "it requires text prompts, and cannot be combined with 'echo'")
        return self

    @property
    def ranks(self) -> int | None:
        return self.logprobs


class CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, events: Events) -> None:
        super().__init__(request, events)
        self._with_logprobs = request.logprobs is not None
        self._cursors: dict[int, _Cursor] = defaultdict(_Cursor)

    def _fragments(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.scores or delta.finish_reason:
            yield self._choice(delta)

    def _choice(self, whole: Delta) -> Json:
        return {
            "index": whole.choice,
            "text": whole.text,
            "logprobs": self._logprobs(whole) if self._with_logprobs else None,
            "finish_reason": whole.finish_reason,
        }

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [score.text for score in delta.scores],
            "token_logprobs": [score.logprob for score in delta.scores],
            "top_logprobs": list(map(_top, delta.scores)),
            "text_offset": list(map(self._cursors[delta.choice].pass_over, delta.scores)),
        }


class _Cursor:
    """Tracks `text_offset` in characters. A token may hold only some of a character's bytes."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at = 0

    def pass_over(self, score: Scored) -> int:
        start = self._at
        self._at += len(self._decoder.decode(score.utf8))
        return start


def _top(score: Scored) -> dict[str, float | None] | None:
    """The top logprobs, always including the chosen token. If two decode alike, the likelier is kept."""
    if score.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for each in sorted([*score.top, score], key=lambda each: -(each.logprob or 0)):
        top.setdefault(each.text, each.logprob)
    return top
