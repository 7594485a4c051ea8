"""The pool of recurrent states in plain torch: short convolutions and the gated delta rule."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from emberline.model.packed.step import Step
from emberline.model.spec.caches import StateShape
from emberline.model.torch.hardware import to_device

_PIECE = 64  # the tokens that the delta rule solves for at once


@dataclass(frozen=True)
class StateRows:
    """A step's indices. A convolution's inputs are the chunks' histories, and then the step's rows."""

    widths: list[int]
    chunks: torch.Tensor  # [chunks, 4]: first row, width, the slot to read and the slot to write
    taps: torch.Tensor  # [taps, rows]: the inputs of each row's convolution, oldest first
    tails: torch.Tensor  # [chunks, history]: the inputs that are each chunk's next history


class PlainStates:
    def __init__(self, shape: StateShape, slots: int, device: torch.device, dtype: torch.dtype) -> None:
        layers, each = shape
        self._zeros, self._scratch = slots, slots + 1  # what a first chunk reads, and what padding writes
        self._device, self._history = device, each.history
        self.histories = torch.empty(
            layers, slots + 2, each.history, each.channels, device=device, dtype=dtype
        )
        self.matrices = torch.empty(layers, slots + 2, *each.matrices, device=device)
        self.histories[:, self._zeros] = self.matrices[:, self._zeros] = 0

    def begin(self, step: Step) -> StateRows:
        return self.rows([chunk.width for chunk in step.chunks], to_device(self.pack(step), self._device))

    def pack(self, step: Step | None, padding: int = 0) -> NDArray[np.int64]:
        """`StateRows.chunks`, flat. Each padding row is a chunk of one token."""
        chunks, rows = [], len(step.tokens) if step else 0
        for chunk, row in zip(step.chunks, step.first_rows, strict=True) if step else ():
            own, saved = chunk.sequence.state, chunk.sequence.saved_state
            chunks.append(
                (row, chunk.width, saved if saved is not None else own if chunk.start else self._zeros, own)
            )
        chunks += [(row, 1, self._zeros, self._scratch) for row in range(rows, rows + padding)]
        return np.array(chunks, np.int64).ravel()

    def rows(self, widths: list[int], packed: torch.Tensor) -> StateRows:
        history, row, taps, tails = self._history, len(widths) * self._history, [], []
        for at, width in enumerate(widths):
            inputs = np.r_[at * history : (at + 1) * history, row : row + width]
            taps.append(np.lib.stride_tricks.sliding_window_view(inputs, width))
            tails.append(inputs[width:])
            row += width
        indices = (to_device(each, self._device) for each in (np.hstack(taps), np.stack(tails)))
        return StateRows(widths, packed[: 4 * len(widths)].view(-1, 4), *indices)

    def convolve(
        self, rows: StateRows, layer: int, values: torch.Tensor, weight: torch.Tensor
    ) -> torch.Tensor:
        """Convolves each channel of `values`, `[rows, channels]`, with `weight`, `[taps, channels]`."""
        histories = self.histories[layer]
        inputs = torch.cat([histories.index_select(0, rows.chunks[:, 2]).flatten(0, 1), values])
        histories.index_copy_(0, rows.chunks[:, 3], inputs[rows.tails])
        output = torch.zeros_like(values, dtype=torch.float32)
        for taps, factors in zip(rows.taps, weight, strict=True):
            output.addcmul_(inputs.index_select(0, taps), factors)
        return output.to(values.dtype)

    def delta_rule(self, rows: StateRows, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        """For each token, a head's matrix S decays, learns to map key to value, and then maps the query.

            S *= exp(decay);  S += key ⊗ rate (value - key S);  output = query S

        `inputs` are query and key `[rows, key heads, key size]`, value `[rows, heads, value size]`, and
        decay and rate `[rows, heads]`, all in float32.
        """
        query, key, value, decay, rate = inputs
        query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key))
        matrices, output, alike = self.matrices[layer], torch.empty_like(value), defaultdict(list)
        for at, width in enumerate(rows.widths):
            alike[width].append(at)
        for width, members in alike.items():
            first, _, sources, targets = rows.chunks[members].T
            state = matrices[sources]
            for piece in (first[:, None] + torch.arange(width, device=self._device)).split(_PIECE, 1):
                parts = (each[piece].transpose(1, 2) for each in (query, key, value, decay, rate))
                output[piece] = _solve(state, *parts).transpose(1, 2)
            matrices[targets] = state
        return output


def _solve(state: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """The rule for several tokens, `[chunks, heads, tokens, ...]`, at once. Updates `state` in place.

    What a token adds depends linearly on what earlier ones added, so all of it is one triangular system.
    """
    query, key, value, decay, rate = inputs
    decayed, rate = decay.cumsum(-1)[..., None], rate[..., None]
    between = (decayed - decayed.mT).tril().exp().tril()  # how much of a token's addition a later one sees
    wanted = rate * (value - decayed.exp() * (key @ state))
    added = torch.linalg.solve_triangular(
        rate * between * (key @ key.mT), wanted, upper=False, unitriangular=True
    )
    output: torch.Tensor = decayed.exp() * (query @ state) + (between * (query @ key.mT)) @ added
    state.mul_(decayed[..., -1:, :].exp()).add_((key * between[..., -1, :, None]).mT @ added)
    return output
