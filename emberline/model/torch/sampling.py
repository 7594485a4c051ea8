"""From logits to tokens, each row by its own request's rules, with one wait for the device."""

import torch

from emberline.engine.sequence import Draw, Sequence
from emberline.model.sampling.filters import drop_unlikely
from emberline.model.sampling.noise import gumbel_noise
from emberline.model.sampling.penalties import penalize
from emberline.model.transfer import to_device

_GREEDY_BELOW = 1e-5  # dividing by less would overflow
_CPU_ROWS_AT_ONCE = 8  # they stay in its cache
GPU_ROWS_AT_ONCE = 128


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> list[Draw]:
    """Draw one token for each sequence from its row of `logits`."""
    ranks = [sequence.sampling.ranks for sequence in sequences]
    reports = [
        _report(logits[rows], _choose(logits[rows].float(), sequences[rows]), max(ranks))
        for rows in _slices(logits)
    ]
    return _read(reports, ranks)


def score(logits: torch.Tensor, tokens: list[int], ranks: int) -> list[Draw]:
    """What drawing these tokens from these rows would have reported."""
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
        # The Gumbel trick: unlike a walk along the cumulative sum, it shrugs off rounding in the logits.
        tokens[rows] = _argmax(scores + gumbel_noise(scores, list(drawn.values())))
    return tokens


def _argmax(scores: torch.Tensor) -> torch.Tensor:
    # numpy's is vectorised, and many times faster.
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
