"""Top-k, top-p, min-p and typical-p, in transformers' order. They work on a row's likeliest tokens alone."""

from typing import NamedTuple

import numpy as np

from emberline.engine.sequence import Sampling
from emberline.model.sampling.device import Array, Device

_FIRST_WIDTH = 64
WIDENING = 16


class Candidates(NamedTuple):
    tokens: Array
    scores: Array  # after the temperature; minus infinity if a filter dropped the token
    is_complete: Array  # for each row, whether the filters would drop all other tokens too


def first_width(sampling: Sampling, size: int) -> int:
    """How many of `size` tokens are likely to be enough, or 0 if no filter applies."""
    if has_top_k(sampling, size):
        width = _FIRST_WIDTH
        while width <= sampling.top_k:  # tokens that tie with the last are kept too
            width *= WIDENING
        return width
    if sampling.top_p < 1 or sampling.min_p:
        return _FIRST_WIDTH * 4
    return size if sampling.typical_p < 1 else 0


def has_top_k(sampling: Sampling, size: int) -> bool:
    return 0 < sampling.top_k < size


def find_candidates(scores: Array, samplings: list[Sampling], width: int, on: Device) -> Candidates:
    """Either all of the rows have a top-k, or none has."""
    size, heat = scores.shape[1], on.column([each.temperature for each in samplings])
    top, tokens = on.top(scores, min(width, size))
    top = top / heat
    if is_cut := has_top_k(samplings[0], size):
        top = _drop(top, top < on.take(top, on.column([each.top_k - 1 for each in samplings], np.int64)), on)
    cut = top
    if any(each.top_p < 1 for each in samplings):
        logprobs = on.log_softmax(top) if is_cut else on.take(on.log_softmax(scores / heat), tokens)
        top = _drop(top, top < on.take(top, _reaching(logprobs, [each.top_p for each in samplings], on)), on)
    if any(each.min_p for each in samplings):
        top = _drop(top, top < top[:, :1] + on.xp.log(on.column([each.min_p for each in samplings])), on)
    # After top-k, top-p has summed only these candidates, so top-k itself must have ended among them.
    is_complete = ((cut if is_cut else top)[:, -1] == -np.inf) | (width >= size)
    if any(each.typical_p < 1 for each in samplings):
        top = _drop(top, _atypical(top, [each.typical_p for each in samplings], on), on)
    return Candidates(tokens, top, is_complete)


def _drop(scores: Array, unwanted: Array, on: Device) -> Array:
    return on.xp.where(unwanted, -np.inf, scores)


def _reaching(logprobs: Array, masses: list[float], on: Device) -> Array:
    """The first column at which each row adds up to its mass, or the last. A mass of 1 is never reached."""
    mass = on.column([each if each < 1 else np.inf for each in masses])
    return (on.xp.exp(logprobs).cumsum(-1)[:, :-1] < mass).sum(-1)[:, None]


def _atypical(scores: Array, masses: list[float], on: Device) -> Array:
    logprobs = on.log_softmax(scores)
    entropy = -on.xp.nan_to_num(logprobs * on.xp.exp(logprobs)).sum(-1)[:, None]
    typicality = -abs(logprobs + entropy)
    ordered, order = on.top(typicality, scores.shape[1])
    return typicality < on.take(ordered, _reaching(on.take(logprobs, order), masses, on))
