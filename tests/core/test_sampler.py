from collections import Counter

import pytest
import torch
from transformers import TopPLogitsWarper

from emberline.engine.sequence import Sampling, Sequence
from emberline.model.loading import load_model
from emberline.model.sampler import sample
from emberline.protocol.events import Priority
from emberline.settings import Settings
from tests.support.models import Driver, save_tiny

LOGITS = torch.tensor([0.5, 2.0, -1.0, 1.5, 0.0])


def draw(output=(), prompt=(0,), **sampling):
    sequence = Sequence(list(prompt), Sampling(99, **sampling))
    sequence.tokens += output
    return sample(LOGITS[None], [sequence])[0]


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 1), (1, 0.8), (1.5, 0.5), (1, 0)])
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_p):
    expected = TopPLogitsWarper(top_p)(None, LOGITS[None] / temperature).softmax(-1)[0].tolist()
    counts = Counter(draw(temperature=temperature, top_p=top_p, seed=seed).token for seed in range(3000))
    assert [counts[token] / 3000 for token in range(5)] == pytest.approx(expected, abs=0.025)
    assert set(counts) == {token for token in range(5) if expected[token]}


@pytest.mark.parametrize(
    ("arguments", "token"),
    [
        ({}, 1),
        ({"temperature": 1e-40}, 1),
        ({"logit_bias": {1: -100}}, 3),
        ({"logit_bias": {2: 100}, "temperature": 1}, 2),
        ({"presence_penalty": 0.4, "output": [1, 1]}, 1),
        ({"presence_penalty": 0.6, "output": [1]}, 3),
        ({"frequency_penalty": 0.4, "output": [1]}, 1),
        ({"frequency_penalty": 0.4, "output": [1, 1]}, 3),
        ({"frequency_penalty": -1, "output": [4, 4, 4]}, 4),
        ({"frequency_penalty": 2, "presence_penalty": 2, "prompt": [1, 1]}, 1),
    ],
)
def test_bias_and_penalties_move_the_choice_but_not_the_logprob(arguments, token):
    assert draw(**arguments) == (token, pytest.approx(LOGITS.log_softmax(-1)[token].item()))


def test_a_seeded_reply_is_the_same_alone_and_when_preempted_in_a_crowd(tmp_path):
    model = load_model(Settings(model=save_tiny(tmp_path, "llama"), max_running=3))
    calm, busy = Driver(model.runner, model.limits), Driver(model.runner, model.limits)
    alone, _ = calm.finish(calm.add([5, 6, 7], 30, temperature=1, seed=4))
    other_choice, _ = calm.finish(calm.add([5, 6, 7], 30, choice=1, temperature=1, seed=4))

    sequence = busy.add([5, 6, 7], 30, priority=Priority.BATCH, temperature=1, seed=4)
    busy.engine.step()
    for seed in range(5):
        busy.add([seed + 3] * 9, 5, temperature=1, seed=seed)
    busy.engine.step()
    assert sequence.computed == 0
    assert busy.finish(sequence)[0] == alone != other_choice
