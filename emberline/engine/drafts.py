"""Guesses a sequence's next tokens, from what followed its last ones in the prediction, prompt or reply.

Tokens are held as the characters of a string, since Python searches a string quickly and with no index.
"""

from collections.abc import Iterable
from typing import NamedTuple

MOST_DRAFTS = 15

_LONGEST_STEM = 4
_NEAR = 48  # tokens past an edit, within which a copy is expected to go on
_BREAK = chr(0x10FFFF)  # no token
# How often a guess is right, by the number of tokens that already match. Each sequence then learns its own.
_FIRST_RATES = (0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8)
_LEARNING = 0.15


class _Match(NamedTuple):
    at: int  # where the guess is
    length: int  # how many tokens before it are also the last ones
    anchor: int  # where the last long match ended


class Drafter:
    def __init__(self, growing: list[int], prediction: Iterable[int]) -> None:
        self._growing, self._read = growing, 0
        self._text = _as_text(prediction) + _BREAK
        self._match = _Match(0, _LONGEST_STEM if len(self._text) > 1 else 0, 0)
        self._rates = list(_FIRST_RATES)

    def draft(self, prompt_length: int, least_chances: list[float], forced: list[int]) -> list[int]:
        """Each draft needs its chance of being kept, to be worth its row. Those in `forced` are certain."""
        self._catch_up(prompt_length)
        text, match, chance = self._text, self._match, 1.0
        drafts: list[int] = []
        for place, least in enumerate(least_chances):
            if place < len(forced):
                drafts.append(forced[place])
            else:
                chance *= self._rates[self._grade(match)]
                if chance < least or text[match.at] == _BREAK:
                    break
                drafts.append(ord(text[match.at]))
            text += chr(drafts[-1])
            match = _follow(match, text)
        return drafts

    def _catch_up(self, prompt_length: int) -> None:
        """Each token grades its guess, even if that was not drafted, so drafts resume when they can hit."""
        unmatched = max(self._read, prompt_length, len(self._growing) - MOST_DRAFTS - 1)
        self._text += _as_text(self._growing[self._read : unmatched])
        for token in self._growing[unmatched:]:
            if grade := self._grade(self._match):
                is_hit = self._text[self._match.at] == chr(token)
                self._rates[grade] += _LEARNING * (is_hit - self._rates[grade])
            self._text += chr(token)
            self._match = _follow(self._match, self._text)
        self._read = len(self._growing)

    def _grade(self, match: _Match) -> int:
        return min(match.length, len(self._rates) - 1)


def _follow(match: _Match, text: str) -> _Match:
    """The match after the last token of `text`."""
    at, length, anchor = match
    if length and text[at] == text[-1]:
        return _Match(at + 1, length + 1, at + 1 if length >= _LONGEST_STEM else anchor)
    found, end = _Match(0, 0, anchor), len(text) - 1
    for length in range(1, _LONGEST_STEM + 1):
        stem = text[-length:]
        start = text.find(stem, anchor, min(anchor + _NEAR, end))
        if start < 0 and (start := text.rfind(stem, 0, end)) < 0:
            break
        found = _Match(start + length, length, anchor)
    return found


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
