"""What the engine says, whichever API asked: deltas of each choice, then the usage."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


class Priority(IntEnum):
    LIVE = 0
    BATCH = 1


@dataclass(frozen=True, slots=True)
class Scored:
    """A token with its logprob, and the likeliest tokens for its place."""

    text: str
    utf8: bytes
    logprob: float | None  # None: the first token of a prompt
    top: tuple["Scored", ...] = ()
    is_end: bool = False


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Delta:
    choice: int
    text: str = ""
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    scores: list[Scored] = field(default_factory=list)
    logprob: float | None = None  # of the token that it stands for, if any

    @staticmethod
    def join(deltas: list["Delta"]) -> "Delta":
        return Delta(
            choice=deltas[-1].choice,
            text="".join(delta.text for delta in deltas),
            finish_reason=deltas[-1].finish_reason,
            reasoning="".join(delta.reasoning for delta in deltas),
            calls=[call for delta in deltas for call in delta.calls],
            scores=[score for delta in deltas for score in delta.scores],
        )


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0


Events = AsyncGenerator[Delta | Usage, None]
