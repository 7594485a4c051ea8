"""Encodes a chat so that only its template can write control tokens. A message that spells one gets text.

Such text is put between two marks before the template sees it, and the prompt is encoded piece by piece.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from emberline.text.rendering import literal_text
from emberline.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # private-use characters
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])")


class ControlTokens:
    """The special tokens, and the added ones that the checkpoint lists or else that the template writes."""

    def __init__(self, vocabulary: Vocabulary, backend: "Tokenizer", template: str) -> None:
        self._encode = partial(vocabulary.encode, plain=True)
        self._backend = backend
        self._newline = self._encode("\n")
        added = backend.get_added_tokens_decoder()
        self._ids = {token.content: id for id, token in added.items()}
        listed, literals = vocabulary.tokenizer.chat_control_tokens, literal_text(template)

        def is_control(text: str) -> bool:
            return (text in literals and not text.isspace()) if listed is None else text in listed

        texts = [token.content for token in added.values() if token.special or is_control(token.content)]
        longest_first = sorted(texts, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if texts else None

    def mark(self, value: Any) -> Any:
        """A copy of a JSON value, with the control tokens in its strings and keys marked."""
        if isinstance(value, str):
            text = value.replace(_OPEN, "").replace(_CLOSE, "")  # a caller must not write marks
            return self._pattern.sub(rf"{_OPEN}\g<0>{_CLOSE}", text) if self._pattern else text
        if isinstance(value, dict):
            return {self.mark(key): self.mark(each) for key, each in value.items()}
        return list(map(self.mark, value)) if isinstance(value, list | tuple) else value

    def encode(self, prompt: str) -> list[int]:
        """A template may cut a marked token in two. Each mark still ends a piece, so no token can form."""
        first, *rest = _MARK.split(prompt)
        marks, pieces = rest[::2], rest[1::2]
        ids = self._encode(first)
        for before, piece, after in zip(marks, pieces, [*marks[1:], None], strict=False):
            if (before, after) == (_OPEN, _CLOSE) and piece in self._ids:
                ids += self._spell_out(piece)
            elif piece:
                ids += self._in_the_middle(self._encode, piece)
        return ids

    def _spell_out(self, token: str) -> list[int]:
        ids = self._in_the_middle(self._without_added_tokens, token)
        if self._ids[token] in ids:
            raise ValueError(f"{token!r} cannot stay text, since the tokenizer has no other way to spell it")
        return ids

    def _in_the_middle(self, encode: Callable[[str], list[int]], piece: str) -> list[int]:
        """SentencePiece puts a space before a text. A newline takes that space, and is then cut off."""
        ids, size = encode("\n" + piece), len(self._newline)
        return ids[size:] if ids[:size] == self._newline else encode(piece)

    def _without_added_tokens(self, text: str) -> list[int]:
        """Runs the stages one by one, since the backend can be told to ignore only the special tokens."""
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        if normalizer is not None:
            text = normalizer.normalize_str(text)
        words = [text] if splitter is None else [word for word, _ in splitter.pre_tokenize_str(text)]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]
