"""Counts of tokens that another server gave."""

from contextlib import suppress
from typing import Any

_MOST_TOKENS = 2**40


def token_count(given: Any) -> int:
    """`3.0` and `"3"` are 3. What is no count is 0, since a good answer must not be lost over it."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= (count := int(float(given))) < _MOST_TOKENS:
            return count
    return 0
