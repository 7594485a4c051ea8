"""Samples tokens from logits, each row with its own request's parameters, syncing with the device once.

Penalties, logit bias and the grammar mask apply first, then temperature and the filters. The randomness
depends only on seed, choice and position, so neither batching nor preemption changes it.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch

from emberline.engine.sequence import Draw, Sampling, Sequence
from emberline.model.torch.hardware import to_device

_GREEDY_BELOW = 1e-5  # dividing by less would overflow
_CPU_ROWS_AT_ONCE = 8  # few enough to stay in the CPU's cache
GPU_ROWS_AT_ONCE = 128

_BANNED = -1e9  # finite, so that a banned token is still chosen if the grammar allows no other

_FIRST_GUESS = 256  # how many tokens top-p sorts first on a CPU, which is usually enough

# MurmurHash3's finalizer, as 32-bit signed integers.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> list[Draw]:
    """Draw one token for each sequence from its row of `logits`."""
    ranks = [sequence.sampling.ranks for sequence in sequences]
    reports = [
        _report(logits[rows], _choose(logits[rows].float(), sequences[rows]), max(ranks))
        for rows in _slices(logits)
    ]
    return _read(reports, ranks)


def score(logits: torch.Tensor, tokens: list[int], ranks: int) -> list[Draw]:
    """Returns the logprobs of the given tokens, in the same form as if they had been sampled."""
    given = to_device(tokens, logits.device)
    return _read(
        [_report(logits[rows], given[rows], ranks) for rows in _slices(logits)], [ranks] * len(tokens)
    )


def _slices(logits: torch.Tensor) -> list[slice]:
    size = _CPU_ROWS_AT_ONCE if logits.is_cpu else GPU_ROWS_AT_ONCE
    return [slice(start, start + size) for start in range(0, len(logits), size)]


def _choose(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    scores = penalize(logits, sequences)
    tokens = _argmax(scores)
    if drawn := {
        row: each for row, each in enumerate(sequences) if each.sampling.temperature >= _GREEDY_BELOW
    }:
        rows, samplings = to_device(list(drawn), scores.device), [each.sampling for each in drawn.values()]
        heat = to_device([[sampling.temperature] for sampling in samplings], scores.device, torch.float32)
        scores = drop_unlikely(scores[rows] / heat, samplings)
        # The Gumbel-max trick is less sensitive to rounding in the logits than a search of the CDF is.
        tokens[rows] = _argmax(scores + gumbel_noise(scores, list(drawn.values())))
    return tokens


def _argmax(scores: torch.Tensor) -> torch.Tensor:
    # On a CPU, numpy's argmax is vectorised and many times faster than torch's.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def _report(logits: torch.Tensor, tokens: torch.Tensor, ranks: int) -> torch.Tensor:
    """`[rows, 1 + ranks, 2]`: the token and then the likeliest ones, each as an id and a logprob."""
    logprobs = logits.float().log_softmax(-1)
    ids = tokens[:, None]
    if ranks:
        ids = torch.cat([ids, logprobs.topk(min(ranks, logprobs.shape[1])).indices], dim=1)
    return torch.stack([ids.float(), logprobs.gather(1, ids)], dim=-1)


def _read(reports: list[torch.Tensor], ranks: list[int]) -> list[Draw]:
    rows = torch.cat(reports).tolist() if reports else []
    return [
        Draw(int(token), logprob, tuple((int(id), value) for id, value in top[:wanted]))
        for ((token, logprob), *top), wanted in zip(rows, ranks, strict=True)
    ]


def penalize(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Applies the penalties, the logit bias and the grammar mask, without modifying `logits`."""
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
    """The tokens that would complete an n-gram that is already in `tokens`."""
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


def drop_unlikely(scores: torch.Tensor, samplings: list[Sampling]) -> torch.Tensor:
    """Applies top-k, top-p, min-p and typical-p in place, in the same order as transformers."""
    size = scores.shape[1]
    filters: list[tuple[Callable[[torch.Tensor, list[float]], torch.Tensor], list[float], float]] = [
        (_beyond_top_k, [each.top_k if 0 < each.top_k < size else 0 for each in samplings], 0),
        (_beyond_top_p, [each.top_p for each in samplings], 1),
        (_below_min_p, [each.min_p for each in samplings], 0),
        (_atypical, [each.typical_p for each in samplings], 1),
    ]
    for find, values, idle in filters:
        if active := {row: value for row, value in enumerate(values) if value != idle}:
            rows = to_device(list(active), scores.device)
            part = scores[rows]
            scores[rows] = part.masked_fill_(find(part, list(active.values())), -torch.inf)
    return scores


def _beyond_top_k(scores: torch.Tensor, counts: list[float]) -> torch.Tensor:
    last = to_device([[count - 1] for count in counts], scores.device)
    return scores < scores.topk(int(max(counts))).values.gather(1, last)


def _beyond_top_p(scores: torch.Tensor, masses: list[float]) -> torch.Tensor:
    probabilities, mass, size = scores.softmax(-1), _column(masses, scores), scores.shape[1]
    # A CPU sorts only as many tokens as needed. A GPU sorts all, since checking would force a sync.
    width = _FIRST_GUESS if scores.is_cpu else size
    while True:
        top = (probabilities.topk(width) if width < size else probabilities.sort(descending=True)).values
        sums = top.cumsum(-1)
        if width >= size or (sums[:, -1:] >= mass).all():
            return probabilities < top.gather(1, _first_to_reach(sums, mass))
        width *= 16


def _below_min_p(scores: torch.Tensor, shares: list[float]) -> torch.Tensor:
    return scores < scores.amax(-1, keepdim=True) + _column(shares, scores).log()


def _atypical(scores: torch.Tensor, masses: list[float]) -> torch.Tensor:
    logprobs, probabilities = scores.log_softmax(-1), scores.softmax(-1)
    # cumsum() is used because sum() adds in an order that depends on the shape, and so on the other rows.
    entropy = -(logprobs * probabilities).nan_to_num().cumsum(-1)[:, -1:]
    oddness = (logprobs + entropy).abs()
    ordered, order = oddness.sort(-1)
    sums = probabilities.gather(1, order).cumsum(-1)
    return oddness > ordered.gather(1, _first_to_reach(sums, _column(masses, scores)))


def _first_to_reach(sums: torch.Tensor, mass: torch.Tensor) -> torch.Tensor:
    return (sums < mass).sum(-1, keepdim=True).clamp_max(sums.shape[1] - 1)


def _column(values: list[float], like: torch.Tensor) -> torch.Tensor:
    return to_device(values, like.device, like.dtype)[:, None]


def gumbel_noise(like: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Noise from a hash of each row's key and each token's id. A generator would need one call per row."""
    keys = to_device(list(map(_key, sequences)), like.device, torch.int32)
    bits = (
        torch.arange(like.shape[1], dtype=torch.int32, device=like.device) * (keys[:, :1] | 1) + keys[:, 1:]
    )
    for multiplier in _MULTIPLIERS:
        bits ^= (bits >> 16) & 0xFFFF
        bits *= multiplier
    # The top 23 bits plus half a step give a value strictly between 0 and 1.
    uniform = (bits >> 9).float().add_(2**22 + 0.5).mul_(2**-23)
    return uniform.log_().neg_().log_().neg_()


def _key(sequence: Sequence) -> tuple[int, ...]:
    name = f"{sequence.sampling.seed}/{sequence.choice}/{len(sequence.tokens)}"
    return struct.unpack("<ii", hashlib.blake2b(name.encode(), digest_size=8).digest())
