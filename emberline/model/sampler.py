"""From logits to tokens, each row by its own request's rules."""

import hashlib
from collections import Counter

import torch

from emberline.engine.runner import Draw
from emberline.engine.sequence import Sequence

_GREEDY_BELOW = 1e-5  # dividing by less would overflow


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> list[Draw]:
    """Draw one token for each sequence from its row of `logits`."""
    if not sequences:
        return []
    logprobs = logits.float().log_softmax(dim=-1)
    tokens = torch.stack([_choose(row, sequence) for row, sequence in zip(logprobs, sequences, strict=True)])
    chosen = logprobs.gather(1, tokens[:, None])[:, 0]
    return list(map(Draw, tokens.tolist(), chosen.tolist()))


def _choose(scores: torch.Tensor, sequence: Sequence) -> torch.Tensor:
    sampling = sequence.sampling
    if offsets := _offsets(sequence):
        tokens = torch.tensor(list(offsets), device=scores.device)
        scores = scores.index_add(0, tokens, scores.new_tensor(list(offsets.values())))
    if sampling.temperature < _GREEDY_BELOW:
        return scores.argmax()
    scores = scores / sampling.temperature
    if sampling.top_p < 1:
        scores = _keep_nucleus(scores, sampling.top_p)
    # The Gumbel trick: unlike a walk along the cumulative sum, it shrugs off rounding in the logits.
    return (scores + _gumbel_noise(scores, sequence)).argmax()


def _offsets(sequence: Sequence) -> dict[int, float]:
    """The request's bias, less OpenAI's penalties, which count the reply's tokens and not the prompt's."""
    sampling = sequence.sampling
    offsets = dict(sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in Counter(sequence.output).items():
            penalty = count * sampling.frequency_penalty + sampling.presence_penalty
            offsets[token] = offsets.get(token, 0) - penalty
    return offsets


def _keep_nucleus(scores: torch.Tensor, top_p: float) -> torch.Tensor:
    probabilities, order = scores.softmax(dim=-1).sort(descending=True, stable=True)
    outside = probabilities.cumsum(dim=-1) - probabilities >= top_p
    outside[0] = False
    return scores.masked_fill(outside.scatter(0, order, outside), -torch.inf)


def _gumbel_noise(like: torch.Tensor, sequence: Sequence) -> torch.Tensor:
    """Depends on seed, choice and position alone, so preemption and company cannot change a draw."""
    key = f"{sequence.sampling.seed}/{sequence.choice}/{len(sequence.tokens)}".encode()
    seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    generator = torch.Generator(like.device).manual_seed(seed)
    uniform = torch.rand(like.shape, generator=generator, device=like.device)
    return -(-uniform.clamp_min(1e-20).log()).log()
