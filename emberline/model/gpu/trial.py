"""The short input on which a tuned network must agree with the plain one."""

from itertools import count, islice

import torch

from emberline.engine.runner import Chunk
from emberline.engine.scheduler import Limits
from emberline.engine.sequence import Sampling, Sequence
from emberline.model.torch.runner import Network
from emberline.model.torch.step import Step

_LENGTHS = (70, 21, 4)  # three, so that a graph pads; the first spans several tiles and blocks
_TOKEN_IDS = 97  # any vocabulary has these
# The logits' error, as a share of their spread. Rounding makes a few hundredths in bfloat16.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}


class Disagreement(Exception):
    pass


class Trial:
    """A step of prompts, then a step of decoding. Together they compile every kernel."""

    def __init__(self, limits: Limits, context_length: int, dtype: torch.dtype) -> None:
        self._tolerance = _TOLERANCES[dtype]
        self._expected: list[torch.Tensor] = []
        self._steps: list[list[Chunk]] = [[], []]
        blocks = count()
        for length in (min(length, context_length) for length in _LENGTHS[: limits.max_running]):
            tokens = [(length + at * at) % _TOKEN_IDS for at in range(length)]
            own = list(islice(blocks, -(-length // limits.block_tokens)))[::-1]
            self._steps[0].append(_chunk(tokens[:-1], own, 0))
            self._steps[1].append(_chunk(tokens, own, length - 1))
        self.blocks = next(blocks)

    def learn(self, plain: Network) -> None:
        self._expected = self._logits(plain)

    def check(self, network: Network) -> None:
        for logits, expected in zip(self._logits(network), self._expected, strict=True):
            error = float((logits - expected).norm() / expected.norm())
            if not error <= self._tolerance:
                raise Disagreement(f"the logits are {error:.1%} away from plain torch's")

    @torch.inference_mode()
    def _logits(self, network: Network) -> list[torch.Tensor]:
        """Less each row's mean, which no draw depends on, and which some models make very large."""
        by_step = [network(Step(chunks)).cpu().float() for chunks in self._steps]
        return [logits - logits.mean(-1, keepdim=True) for logits in by_step]


def _chunk(tokens: list[int], blocks: list[int], start: int) -> Chunk:
    sequence = Sequence(tokens, Sampling(max_tokens=1))
    sequence.blocks = blocks
    return Chunk(sequence, start, len(tokens))
