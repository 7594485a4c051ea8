"""The engine against stock transformers: equal greedy tokens, and logprobs within the tolerance."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from emberline.engine.runner import LoadedModel
from emberline.model import cpu
from emberline.model.loading import load_model
from emberline.model.transformers.hooked import PACKED_TYPES
from emberline.protocol.base import Priority
from emberline.settings import Settings
from tests.support.models import VOCABULARY, Driver, save_tiny, stock_greedy
from tests.support.processes import SMOL

TOLERANCE = 2e-4  # absolute, on logprobs, in float32
REPLY = 12
TEXT = (
    "The lighthouse keeper had not seen a ship for eleven weeks when, on a clear morning in March, a small "
    "red sail appeared beyond the reef. He put down his cup, climbed the stairs two at a time, and"
)

WINDOW = {"sliding_window": 8}
MIXED_LAYERS = WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"factor": 16.0, "original_max_position_embeddings": 16}
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 52}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


REAL = {"SmolLM2": SMOL, "gpt2": "openai-community/gpt2"}
PACKED = {
    "llama": {},
    "llama/biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama/llama3-rope": rope("llama3", **LLAMA3),
    "llama/linear-rope": rope("linear", factor=2.0),
    "llama/bfloat16": {"stored_as": torch.bfloat16},
    "llama/float16": {"stored_as": torch.float16},
    "ministral3": {"head_dim": 16} | rope("yarn", **YARN, llama_4_scaling_beta=0.5),
    "mistral": WINDOW,
    "mixtral": WINDOW | EXPERTS | {"num_local_experts": 4},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "qwen3/yarn": {"head_dim": 16} | rope("yarn", factor=4.0, original_max_position_embeddings=64),
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "phi": {"stored_as": torch.bfloat16},
    "phi3": WINDOW,
    "gemma": {"head_dim": 16},
    "gemma2": MIXED_LAYERS | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gemma3_text": MIXED_LAYERS,
    "gpt2/scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 6},
    "gpt_neox": {"num_key_value_heads": 6},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
}
STOCK = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mamba": {},
    "bloom": {},
    "gpt_oss": MIXED_LAYERS | EXPERTS | {"num_local_experts": 4},
    "llama/dynamic-rope": rope("dynamic", factor=2.0),
    "phi3/longrope": rope("longrope", **LONGROPE) | {"original_max_position_embeddings": 52},
    "openai-gpt": {},
}
LEAN = ["SmolLM2", *(name for name in PACKED if name.split("/")[0] in ("llama", "mistral", "qwen2", "qwen3"))]
LEAN.remove("qwen3/yarn")
# Each model as it is served by default; the lean ones also without a compiler; the packed ones also untuned.
CASES = [
    *((name, "tuned") for name in [*REAL, *PACKED, *STOCK]),
    *((name, "uncompiled") for name in LEAN if name not in REAL),
    *((name, "untuned") for name in PACKED),
    *(
        pytest.param((name, way), marks=pytest.mark.slow)
        for name in REAL
        for way in ("uncompiled", "untuned")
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
        model = load_model(Settings(model=source, device="cpu", kv_cache_mb=128, tuned=way != "untuned"))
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
    assert {name.split("/")[0] for name in PACKED} == PACKED_TYPES


def test_each_model_takes_the_path_meant_for_it(case):
    assert type(getattr(case.model.runner, "network", case.model.runner)).__name__ == case.path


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
    driver = case.driver(blocks=5)
    sequence = driver.add(case.prompt, REPLY, priority=Priority.BATCH)
    for _ in range(4):
        driver.engine.step()
    driver.add([9] * 70, 2)  # a live call that needs the whole pool
    driver.engine.step()
    assert (sequence.output_length, sequence.computed) == (4, 0)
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
