"""Tokens to text, a token at a time.

`tokenizers` has a `DecodeStream`, but it cannot give up an unfinished character when a reply is cut,
and not every tokenizer that transformers loads is built on it.
"""

from collections.abc import Callable, Sequence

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
