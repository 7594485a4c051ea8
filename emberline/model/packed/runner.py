"""The runner for lean and hooked models: one forward pass computes all of a step's sequences, unpadded."""

from collections.abc import Callable

import numpy as np

from emberline.engine.runner import OutOfMemory
from emberline.engine.sequence import Chunk, Draw, Sequence
from emberline.model.packed.step import Step
from emberline.model.sampling import sample, score
from emberline.model.sampling.device import HOST, Array, Device

Network = Callable[[Step], Array]
"""Runs a step's forward pass on its pools, and returns the logits of `step.wanted_rows`."""


class PackedRunner:
    shares_prefixes = True

    def __init__(self, network: Network) -> None:
        self.network = network
        self._logits: Array = None  # of the last step, while it has drafts to check
        self._device = HOST
        self._offsets: dict[Sequence, int] = {}  # a sequence's row of them, less its length

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        self._logits, self._offsets = None, {}
        try:
            logits, self._device = self._forward(Step(chunks))
            return self._draw(chunks, logits)
        except MemoryError as error:
            raise OutOfMemory(str(error)) from error

    def sample_again(self, sequences: list[Sequence]) -> list[Draw]:
        rows = np.array([self._offsets[each] + len(each.tokens) for each in sequences])
        return sample(self._logits[self._device.put(rows)], sequences, self._device)

    def forget(self, sequence: Sequence) -> None:
        """Nothing to free: all that a sequence holds is in the pools, whose places the scheduler owns."""

    def _forward(self, step: Step) -> tuple[Array, Device]:
        return self.network(step), HOST

    def _draw(self, chunks: list[Chunk], logits: Array) -> list[Draw]:
        offsets, row = {}, 0
        for chunk in chunks:
            if chunk.catches_up:
                offsets[chunk.sequence] = row - len(chunk.sequence.tokens)
                row += 1 + len(chunk.drafts)
        drawn = logits[:row]
        for chunk in chunks:
            if chunk.sequence.prompt_scores is not None and (count := len(chunk.unscored)):
                score_prompt(chunk.sequence, logits[row : row + count], self._device)
                row += count
        if len(drawn) == len(offsets):
            return sample(drawn, list(offsets), self._device)
        self._logits, self._offsets = drawn, offsets
        return self.sample_again(list(offsets))


def score_prompt(sequence: Sequence, logits: Array, on: Device) -> None:
    """Records the prompt's logprobs. `logits` are for the sequence's first unscored positions."""
    start = sequence.unscored.start + 1
    scores = score(logits, sequence.tokens[start : start + len(logits)], sequence.sampling.ranks, on)
    sequence.prompt_scores = [*(sequence.prompt_scores or []), *scores]
