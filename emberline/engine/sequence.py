"""One stream of tokens in the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from emberline.protocol.events import FinishReason, Priority


@dataclass(frozen=True, slots=True)
class Sampling:
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    end_tokens: frozenset[int] = frozenset()


class Sequence:
    """Tokens that are known, and how many of them are computed. A step works on the gap."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, choice: int = 0, priority: Priority = Priority.LIVE
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.choice = choice
        self.priority = priority
        self.computed = 0
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.cached_tokens: int | None = None  # of the prompt, when it was first admitted

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.output_length and self.tokens[-1] in self.sampling.end_tokens:
            return "stop"
        return "length" if self.output_length >= self.sampling.max_tokens else None
