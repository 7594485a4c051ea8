"""The engine against stock transformers: equal greedy tokens, and logprobs within the tolerance."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from emberline.engine.runner import LoadedModel
from emberline.model import cpu
from emberline.model.loading import load_model
from emberline.model.spec.architecture import BATCHED_TYPES
from emberline.protocol.base import Priority
from emberline.settings import Settings
from tests.support.architectures import LEAN, PACKED, REAL, STOCK
from tests.support.models import VOCABULARY, Driver, save_tiny, stock_greedy

TOLERANCE = 2e-4  # absolute, on logprobs, in float32
REPLY = 12
TEXT = (
    "The lighthouse keeper had not seen a ship for eleven weeks when, on a clear morning in March, a small "
    "red sail appeared beyond the reef. He put down his cup, climbed the stairs two at a time, and"
)

# Between them, these use all that the pools in plain torch can do.
QUICK_UNTUNED = ("llama", "gemma2", "gpt_oss", "qwen3_5_text")
# Each model on its default path; the lean ones also without a compiler; the packed ones also untuned.
CASES = [
    *((name, "tuned") for name in [*REAL, *PACKED, *STOCK]),
    *((name, "uncompiled") for name in LEAN if name not in REAL),
    *((name, "untuned") for name in QUICK_UNTUNED),
    *(pytest.param((name, "uncompiled"), marks=pytest.mark.slow) for name in REAL),
    *(
        pytest.param((name, "untuned"), marks=pytest.mark.slow)
        for name in [*REAL, *PACKED]
        if name not in QUICK_UNTUNED
    ),
]


@dataclass
class Case:
    model: LoadedModel
    path: str
    prompt_logprobs: list
    prompt: list
    others: list
    expected: dict

    def driver(self, **limits):
        return Driver(self.model.runner, replace(self.model.limits, **limits))

    def check(self, driver, sequence):
        tokens, logprobs = driver.finish(sequence)
        expected_tokens, expected_logprobs = self.expected[tuple(sequence.tokens[: sequence.prompt_length])]
        assert tokens == expected_tokens
        assert logprobs == pytest.approx(expected_logprobs, abs=TOLERANCE)


@pytest.fixture(scope="module", params=CASES, ids=" ".join)
def case(request, tmp_path_factory):
    name, way = request.param
    source = REAL.get(name) or save_tiny(
        tmp_path_factory.mktemp("model"), name.split("/")[0], **(PACKED | STOCK)[name]
    )
    with pytest.MonkeyPatch.context() as patch:
        if way == "uncompiled":
            patch.setattr(cpu, "_load", lambda: None)
        usual = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 128}
        model = load_model(Settings(model=source, tuned=way != "untuned", **usual))
    path = "StockRunner" if name in STOCK else "HookedNetwork"
    if name in LEAN and way != "untuned":
        path = "NativeDecoder" if way == "tuned" else "LeanDecoder"
    return new_case(name, source, model, path)


def new_case(name, source, model, path):
    rng = random.Random(0)

    def noise(length):
        return [rng.randrange(3, VOCABULARY) for _ in range(length)]

    prompt = model.tokenizer.encode(TEXT) if name in REAL else noise(45)
    others = [prompt[: rng.choice([0, 20, 40])] + noise(rng.randint(1, 20)) for _ in range(16)]
    attention = "eager" if name == "gemma2" else None  # older releases default to one that skips the softcap
    stock = AutoModelForCausalLM.from_pretrained(source, dtype="float32", attn_implementation=attention)
    expected = {tuple(each): stock_greedy(stock, each, REPLY) for each in [prompt, others[0], others[-1]]}
    with torch.no_grad():
        logprobs = stock(torch.tensor([prompt]), use_cache=False).logits[0].log_softmax(-1)
    return Case(model, path, logprobs[range(len(prompt) - 1), prompt[1:]].tolist(), prompt, others, expected)


def test_every_packed_type_has_a_case():
    assert {name.split("/")[0] for name in PACKED} == BATCHED_TYPES


def test_each_model_takes_the_path_meant_for_it(case):
    assert type(getattr(case.model.runner, "network", case.model.runner)).__name__ == case.path


@pytest.mark.parametrize(
    "name",
    [
        *QUICK_UNTUNED,
        *(name for name in REAL if name in LEAN),
        *(pytest.param(name, marks=pytest.mark.slow) for name in PACKED if name not in QUICK_UNTUNED),
    ],
)
def test_the_default_rounding_stays_close(name, tmp_path):
    source = REAL.get(name) or save_tiny(tmp_path, name.split("/")[0], **PACKED[name])
    scored = []
    for dtype in ("float32", "auto"):
        model = load_model(Settings(model=source, device="cpu", dtype=dtype, kv_cache_mb=128))
        prompt = model.tokenizer.encode(TEXT) if name in REAL else list(range(3, 48))
        driver = Driver(model.runner, model.limits)
        (sequence := driver.add(prompt, 1)).prompt_scores = []
        driver.finish(sequence)
        scored.append([each.logprob for each in sequence.prompt_scores])
    assert scored[1] == pytest.approx(scored[0], abs=0.1 if name in REAL else 0.02)
    assert scored[1] != scored[0]


def test_alone(case):
    driver = case.driver()
    case.check(driver, driver.add(case.prompt, REPLY))


def test_among_sixteen_others_with_chunked_prompts(case):
    driver = case.driver(step_tokens=37)
    sequences = [driver.add(each, REPLY) for each in [*case.others[:8], case.prompt, *case.others[8:]]]
    for place in (0, 8, 16):
        case.check(driver, sequences[place])


def test_after_a_prefix_hit(case):
    driver = case.driver()
    driver.finish(driver.add([*case.prompt[:35], 5, 6], 1))
    sequence = driver.add(case.prompt, REPLY)
    case.check(driver, sequence)
    assert sequence.cached_tokens == (0 if case.path == "StockRunner" else 32)


def test_after_preemption(case):
    driver = case.driver(blocks=5, free_rows=0)  # with no drafts, a step makes one token
    sequence = driver.add(case.prompt, REPLY, priority=Priority.BATCH)
    for _ in range(4):
        driver.engine.step()
    driver.add([9] * 70, 2)  # a live call that needs the whole pool
    driver.engine.step()
    assert (sequence.output_length, sequence.computed) == (4, 0)
    case.check(driver, sequence)


def test_nothing_that_another_request_left_behind_is_read(case):
    """The pools are so small that every block and state slot has had other users, some of them just now."""
    limits = case.model.limits
    few = {"window_blocks": min(limits.window_blocks, 4), "states": min(limits.states, 3)}
    driver = case.driver(blocks=8, step_tokens=19, max_running=2, **few)
    sequences = [driver.add(each, REPLY) for each in [*case.others[1:5], case.prompt, case.others[-1]]]
    for sequence in sequences[-2:]:
        case.check(driver, sequence)


def test_a_scored_prompt_with_choices_that_share_it(case, monkeypatch):
    monkeypatch.setattr("emberline.model.transformers.stock._SCORED_AT_ONCE", 20)
    driver = case.driver(step_tokens=19)
    driver.finish(driver.add(case.prompt, 1))  # a cached prefix must not skip any score
    first, second = (driver.add(case.prompt, REPLY, choice, choices=2) for choice in range(2))
    first.prompt_scores = []
    case.check(driver, first)
    case.check(driver, second)
    assert [draw.token for draw in first.prompt_scores] == case.prompt[1:]
    assert [draw.logprob for draw in first.prompt_scores] == pytest.approx(
        case.prompt_logprobs, abs=TOLERANCE
    )
