"""What a sequence's past, its bias and its grammar do to its logits."""

from collections import Counter

import numpy as np
import torch

from emberline.engine.sequence import Sequence
from emberline.model.transfer import to_device

_BANNED = -1e9  # finite, so that a grammar which leaves no other token still wins


def penalize(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """`logits` itself is left as it is."""
    return _mask(_offset(_discourage_repeats(logits, sequences), sequences), sequences)


def _discourage_repeats(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """transformers' repetition penalty, which counts the prompt too."""
    factors = [
        dict.fromkeys(each.tokens, penalty) if (penalty := each.sampling.repetition_penalty) != 1 else {}
        for each in sequences
    ]
    if not any(factors):
        return logits
    places, factor = _sparse(factors, logits.device)
    seen = logits[places]
    return logits.index_put(places, torch.where(seen < 0, seen * factor, seen / factor))


def _offset(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    if not any(offsets := list(map(_offsets, sequences))):
        return logits
    places, offset = _sparse(offsets, logits.device)
    return logits.index_put(places, logits[places] + offset)


def _offsets(sequence: Sequence) -> dict[int, float]:
    """The request's bias, less OpenAI's penalties, which count the reply's tokens and not the prompt's."""
    sampling = sequence.sampling
    offsets = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(sequence.output).items():
            penalty = count * sampling.frequency_penalty + sampling.presence_penalty
            offsets[token] = offsets.get(token, 0) - penalty
    if size := sampling.no_repeat_ngram_size:
        offsets |= dict.fromkeys(_repeating_tokens(sequence.tokens, size), _BANNED)
    return offsets


def _repeating_tokens(tokens: list[int], size: int) -> list[int]:
    """Those that would complete an n-gram which is already there."""
    stem = tokens[len(tokens) - size + 1 :]
    return [
        tokens[at]
        for at in range(size - 1, len(tokens))
        if not stem or (tokens[at - 1] == stem[-1] and tokens[at - size + 1 : at] == stem)
    ]


def _mask(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    masks = [sequence.guide.allowed() if sequence.guide else None for sequence in sequences]
    if not any(masks):
        return logits
    width = -(-logits.shape[1] // 8)
    packed = b"".join(mask[:width].ljust(width, b"\0") if mask else b"\xff" * width for mask in masks)
    bytes_ = to_device(np.frombuffer(bytearray(packed), np.uint8), logits.device, torch.uint8)
    bits = bytes_[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return logits.masked_fill(bits.view(len(masks), -1)[:, : logits.shape[1]] == 0, -torch.inf)


def _sparse(
    rows: list[dict[int, float]], device: torch.device
) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    places = [
        [row for row, values in enumerate(rows) for _ in values],
        [token for row in rows for token in row],
    ]
    row, token = to_device(places, device)
    return (row, token), to_device([value for row in rows for value in row.values()], device, torch.float32)
