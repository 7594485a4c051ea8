"""The runner for lean and hooked models: one forward pass computes all of a step's sequences, unpadded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from emberline.engine.runner import Launch, OutOfMemory, Wait
from emberline.engine.sequence import Chunk, Draw, Sequence
from emberline.model.packed.step import Step
from emberline.model.sampling import score, start_sampling
from emberline.model.sampling.device import HOST, Array, Device

Network = Callable[[Step], Array]
"""Runs a step's forward pass on its pools, and returns the logits of `step.wanted_rows`."""


class PackedRunner:
    shares_prefixes = True

    def __init__(self, network: Network) -> None:
        self.network = network
        self._logits: Array = None  # of the last step
        self._device = HOST
        self._offsets: dict[Sequence, int] = {}

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        self.prepare(chunks)({})
        return self.sample([chunk.sequence for chunk in chunks if chunk.catches_up])()

    def prepare(self, chunks: list[Chunk]) -> Launch:
        return partial(self._launch, Step(chunks))

    def sample(self, sequences: list[Sequence]) -> Wait:
        rows = [self._offsets[each] + len(each.tokens) for each in sequences]
        with self._computing():
            wait = start_sampling(self._logits, rows, sequences, self._device)
        return self._computing()(wait)

    def forget(self, sequence: Sequence) -> None:
        """All else that a sequence holds is in the pools, whose places the scheduler owns."""
        self._offsets.pop(sequence, None)

    def _launch(self, step: Step, draws: Mapping[Sequence, Draw]) -> None:
        step.fill(draws)
        self._logits, self._offsets = None, step.logit_offsets  # frees the last logits for this step
        with self._computing():
            self._logits, self._device = self._forward(step)
            row = len(step.wanted_rows) - sum(count for _, count in step.scoring)
            for sequence, count in step.scoring:
                score_prompt(sequence, self._logits[row : row + count], self._device)
                row += count

    def _forward(self, step: Step) -> tuple[Array, Device]:
        return self.network(step), HOST

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemory(str(error)) from error


def score_prompt(sequence: Sequence, logits: Array, on: Device) -> None:
    """Records the prompt's logprobs. `logits` are for the sequence's first unscored positions."""
    start = sequence.unscored.start + 1
    scores = score(logits, sequence.tokens[start : start + len(logits)], sequence.sampling.ranks, on)
    sequence.prompt_scores = [*(sequence.prompt_scores or []), *scores]
