"""Samples tokens from logits, each row with its own request's parameters, in NumPy or on a GPU.

Penalties, logit bias and the grammar mask apply first, then temperature and the filters. How a row is
treated depends on that row alone, so neither batching nor preemption changes a draw.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from emberline.engine.sequence import Draw, Sampling, Sequence
from emberline.model.sampling import filters
from emberline.model.sampling.device import HOST, Array, Device
from emberline.model.sampling.noise import gumbel_noise
from emberline.model.sampling.penalties import Masks, penalize

_GREEDY_BELOW = 1e-5  # dividing by less would overflow
_TOO_NARROW = -1  # in place of a token


class _Way(NamedTuple):
    """Rows that are sampled the same way are sampled together."""

    ranks: int
    is_greedy: bool = True
    width: int = 0  # how many candidates the filters get
    has_top_k: bool = False


@np.errstate(all="ignore")  # the engine reports a logprob that is not a number
def sample(logits: Array, sequences: list[Sequence], on: Device = HOST) -> list[Draw]:
    """Draws a token for each row. It waits for the device once, unless a row needs more candidates."""
    masks = [each.guide.allowed() if each.guide else None for each in sequences]
    size, draws = logits.shape[1], {}
    waiting = defaultdict(list)
    for row, each in enumerate(sequences):
        waiting[_way(each.sampling, size)].append(row)
    while waiting:
        reports = [
            (way, rows, _draw(logits, rows, sequences, masks, way, on))
            for way, alike in waiting.items()
            for rows in _pieces(alike, on)
        ]
        waiting = defaultdict(list)
        for way, rows, report in reports:
            for row, draw in zip(rows, _read(report), strict=True):
                draws[row] = draw
                if draw.token == _TOO_NARROW:
                    waiting[way._replace(width=way.width * filters.WIDENING)].append(row)
    return [draws[row] for row in range(len(sequences))]


@np.errstate(all="ignore")
def score(logits: Array, tokens: list[int], ranks: int, on: Device = HOST) -> list[Draw]:
    """Returns the logprobs of the given tokens, in the same form as if they had been sampled."""
    reports = [
        _report(_rows(logits, rows, on), on.put(np.array(tokens[rows[0] : rows[-1] + 1])), ranks, on)
        for rows in _pieces(list(range(len(tokens))), on)
    ]
    return [draw for report in reports for draw in _read(report)]


def _way(sampling: Sampling, size: int) -> _Way:
    if sampling.temperature < _GREEDY_BELOW:
        return _Way(sampling.ranks)
    return _Way(sampling.ranks, False, filters.first_width(sampling, size), filters.has_top_k(sampling, size))


def _pieces(rows: list[int], on: Device) -> Iterator[list[int]]:
    return (rows[at : at + on.rows_at_once] for at in range(0, len(rows), on.rows_at_once))


def _rows(logits: Array, rows: list[int], on: Device) -> Array:
    is_run = rows[-1] - rows[0] < len(rows)
    return on.floats(logits[slice(rows[0], rows[-1] + 1) if is_run else on.put(np.array(rows))])


def _draw(
    logits: Array, rows: list[int], everyone: list[Sequence], masks: Masks, way: _Way, on: Device
) -> Array:
    logits, sequences = _rows(logits, rows, on), [everyone[row] for row in rows]
    scores = penalize(logits, sequences, [masks[row] for row in rows], on)
    if way.is_greedy:
        return _report(logits, scores.argmax(-1), way.ranks, on)
    # The Gumbel-max trick is less sensitive to rounding in the logits than a search of the CDF is.
    if not way.width:
        noise = gumbel_noise(on.xp.arange(scores.shape[1], device=scores.device), sequences, on)
        heat = on.column([each.sampling.temperature for each in sequences])
        return _report(logits, (scores / heat + noise).argmax(-1), way.ranks, on)
    found = filters.find_candidates(scores, [each.sampling for each in sequences], way.width, on)
    best = (found.scores + gumbel_noise(found.tokens, sequences, on)).argmax(-1)
    report = _report(logits, on.take(found.tokens, best[:, None])[:, 0], way.ranks, on)
    report[:, 0, 0] = on.xp.where(found.is_complete, report[:, 0, 0], _TOO_NARROW)
    return report


def _report(logits: Array, tokens: Array, ranks: int, on: Device) -> Array:
    """`[rows, 1 + ranks, 2]`: the token and then the likeliest ones, each as an id and a logprob."""
    logprobs, ids = on.log_softmax(logits), tokens[:, None]
    if ranks:
        ids = on.xp.concatenate([ids, on.top(logprobs, min(ranks, logprobs.shape[1]))[1]], axis=1)
    return on.xp.stack([on.floats(ids), on.take(logprobs, ids)], axis=-1)


def _read(report: Array) -> list[Draw]:
    return [
        Draw(int(token), logprob, tuple((int(id), value) for id, value in top) if top else ())
        for (token, logprob), *top in report.tolist()
    ]
