"""The Triton pools against the plain ones in float32, on blocks in no order, in pools full of NaN."""

import random

import pytest
import torch

from emberline.engine.limits import Limits
from emberline.engine.sequence import Images
from emberline.model.packed.step import Step
from emberline.model.spec.caches import KvShape, State, StateShape
from emberline.model.torch.attention import AttentionConfig
from emberline.model.torch.kv_pool import PlainPool
from emberline.model.torch.states import PlainStates
from tests.gpu.steps import scattered_tables, step_of
from tests.support.states import compare_delta_rules

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
T4, L4 = (7, 5), (8, 9)


def compare(device, steps, heads, rules, dtype, card=None):
    from emberline.model.torch.gpu.kv_pool import Card, TritonPool

    (kv_heads, group, size), lengths = heads, [end for _, end in steps[-1]]
    tables = scattered_tables(lengths, random.Random(0))
    shape, limits = KvShape(2, kv_heads, size), Limits(sum(map(len, tables)), 1, 1)
    tuned, plain = TritonPool(shape, limits, device, dtype), PlainPool(shape, limits, device, torch.float32)
    tuned._card = Card(*card) if card else tuned._card
    for half in tuned.layers[1]:
        half.fill_(torch.nan)
    torch.manual_seed(0)
    for step in (step_of(spans, tables) for spans in steps):
        for chunk in step.chunks if rules.is_bidirectional else ():
            span = range(chunk.start + chunk.width // 4, chunk.end)
            chunk.sequence.images = Images(dict, spans=(span,), is_bidirectional=True)
        step = Step(step.chunks)
        projected = torch.randn(len(step.tokens), kv_heads * (group + 2), size).to(device, dtype)
        inputs = projected.split([kv_heads * group, kv_heads, kv_heads], dim=1)
        expected = plain.begin(step)(1, *(each.float() for each in inputs), rules)
        output = tuned.begin(step)(1, *inputs, rules)
        torch.testing.assert_close(output.float(), expected, rtol=0, atol=TOLERANCES[dtype])


def prompts_then_a_mix_then_decoding(lengths):
    middles = [end - (2 if at % 2 else end // 2) for at, end in enumerate(lengths)]
    return [
        [(0, middle) for middle in middles],
        [(middle, end - 1) for middle, end in zip(middles, lengths, strict=True)],
        [(end - 1, end) for end in lengths],
    ]


@pytest.mark.parametrize(
    ("heads", "rules", "dtype", "card"),
    [
        ((2, 1, 64), AttentionConfig(0.125), torch.float32, (L4, 1)),
        ((1, 7, 80), AttentionConfig(0.1, window=20), torch.float16, (L4, 1)),
        ((1, 2, 6), AttentionConfig(1, window=1), torch.float32, (L4, 1)),
        ((1, 2, 24), AttentionConfig(0.5, window=37, softcap=1.5), torch.float16, (T4, 3)),
        ((1, 2, 16), AttentionConfig(0.5, window=30, is_bidirectional=True), torch.float32, (T4, 9)),
        pytest.param((1, 20, 256), AttentionConfig(0.06), torch.float16, (T4, 1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prompts_and_decoding_in_one_call(device, heads, rules, dtype, card):
    compare(device, prompts_then_a_mix_then_decoding([70, 17, 4, 33]), heads, rules, dtype, card)


@pytest.mark.parametrize("window", [None, 90])
def test_one_stream_is_split_over_its_context(device, window):
    steps = [[(0, 190)], [(190, 199)], [(199, 200)]]
    compare(device, steps, (1, 1, 16), AttentionConfig(0.5, window), torch.float32, (L4, 2))


def test_a_sink_counts_once_however_the_context_is_split(device):
    rules = AttentionConfig(0.5, sinks=torch.tensor([3.0, -1.0], device=device))
    compare(device, [[(0, 99)], [(99, 100)]], (1, 2, 16), rules, torch.float32, (L4, 2))


def test_the_delta_rule(device):
    from emberline.model.torch.gpu.pools import TritonStates

    shape = StateShape(2, State(1, 1, (2, 6, 40)))
    compare_delta_rules(
        *(kind(shape, 3, device, torch.float32) for kind in (TritonStates, PlainStates)), 1, [5, 1]
    )


@pytest.mark.parametrize("heads", [(8, 2, 128), (8, 4, 128), (5, 3, 64), (4, 2, 256)], ids=str)
def test_real_sizes_in_the_cards_own_dtype(gpu_dtype, device, heads):
    rng = random.Random(1)
    for lengths in ([5000], [rng.randint(4, 600) for _ in range(100)]):
        compare(
            device,
            prompts_then_a_mix_then_decoding(lengths),
            heads,
            AttentionConfig(heads[2] ** -0.5),
            gpu_dtype,
        )
