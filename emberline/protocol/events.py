"""What a backend says, whichever API asked: deltas of text, then the usage."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

FinishReason = Literal["stop", "length"]


class Priority(IntEnum):
    LIVE = 0
    BATCH = 1


@dataclass(frozen=True, slots=True)
class Delta:
    choice: int
    text: str
    finish_reason: FinishReason | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


Events = AsyncGenerator[Delta | Usage, None]
