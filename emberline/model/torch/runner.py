"""The runner for lean and hooked models: one forward pass computes all of a step's sequences, unpadded."""

from collections.abc import Callable
from typing import Protocol

import torch

from emberline.engine.sequence import Chunk, Draw, Sequence
from emberline.model.sampling import sample, score
from emberline.model.torch.hardware import naming_out_of_memory, to_device
from emberline.model.torch.pools import Caches
from emberline.model.torch.sampling import for_sampling
from emberline.model.torch.step import Step

Network = Callable[[Step], torch.Tensor]
"""Runs a step's forward pass on its pools, and returns the logits of `step.wanted_rows`."""


class Decoder(Protocol):
    """A network in torch. Its `forward` sees only tensors, so a CUDA graph can record it."""

    def __call__(self, step: Step) -> torch.Tensor: ...

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted_rows: torch.Tensor, caches: Caches
    ) -> torch.Tensor: ...


class PackedRunner:
    shares_prefixes = True

    def __init__(self, network: Network) -> None:
        self.network = network
        self._logits = torch.empty(0)  # of the last step, while it has drafts to check
        self._offsets: dict[Sequence, int] = {}  # a sequence's row of them, less its length

    @naming_out_of_memory()
    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Draw]:
        self._logits, self._offsets, row = torch.empty(0), {}, 0
        logits = self.network(Step(chunks))
        for chunk in chunks:
            if chunk.catches_up:
                self._offsets[chunk.sequence] = row - len(chunk.sequence.tokens)
                row += 1 + len(chunk.drafts)
        drawn = logits[:row]
        for chunk in chunks:
            if chunk.sequence.prompt_scores is not None and (count := len(chunk.unscored)):
                score_prompt(chunk.sequence, logits[row : row + count])
                row += count
        if len(drawn) == len(self._offsets):
            sequences, self._offsets = list(self._offsets), {}
            return sample_from(drawn, sequences)
        self._logits = drawn
        return self.sample_again(list(self._offsets))

    @torch.inference_mode()
    def sample_again(self, sequences: list[Sequence]) -> list[Draw]:
        rows = [self._offsets[each] + len(each.tokens) for each in sequences]
        return sample_from(self._logits[to_device(rows, self._logits.device)], sequences)

    def forget(self, sequence: Sequence) -> None:
        """Nothing to free: all that a sequence holds is in the pools, whose places the scheduler owns."""


def sample_from(logits: torch.Tensor, sequences: list[Sequence]) -> list[Draw]:
    values, on = for_sampling(logits)
    return sample(values, sequences, on)


def score_prompt(sequence: Sequence, logits: torch.Tensor) -> None:
    """Records the prompt's logprobs. `logits` are for the sequence's first unscored positions."""
    start = sequence.unscored.start + 1
    values, on = for_sampling(logits)
    scores = score(values, sequence.tokens[start : start + len(logits)], sequence.sampling.ranks, on)
    sequence.prompt_scores = [*(sequence.prompt_scores or []), *scores]
