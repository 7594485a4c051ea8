"""Takes the unlikely tokens out of a draw, in the order in which transformers does."""

from collections.abc import Callable

import torch

from emberline.engine.sequence import Sampling
from emberline.model.transfer import to_device

_FIRST_GUESS = 256  # tokens, which hold most nuclei


def drop_unlikely(scores: torch.Tensor, samplings: list[Sampling]) -> torch.Tensor:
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
    # A CPU sorts only as much as it must. A GPU sorts all, sooner than stop to ask how much.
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
    entropy = (
        -(logprobs * probabilities).nan_to_num().cumsum(-1)[:, -1:]
    )  # sum()'s order varies with the shape
    oddness = (logprobs + entropy).abs()
    ordered, order = oddness.sort(-1)
    sums = probabilities.gather(1, order).cumsum(-1)
    return oddness > ordered.gather(1, _first_to_reach(sums, _column(masses, scores)))


def _first_to_reach(sums: torch.Tensor, mass: torch.Tensor) -> torch.Tensor:
    return (sums < mass).sum(-1, keepdim=True).clamp_max(sums.shape[1] - 1)


def _column(values: list[float], like: torch.Tensor) -> torch.Tensor:
    return to_device(values, like.device, like.dtype)[:, None]
