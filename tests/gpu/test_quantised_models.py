"""Quantised models on the Triton product and in graphs, against plain torch on the same weights."""

import gc
import random

import pytest
import torch

from benchmarks.gpu_models import SMALL, TINY, save_random
from emberline.model import loading
from emberline.model.torch.decoder import LeanDecoder
from emberline.model.torch.quantised import Quantised
from emberline.model.transformers.hooked import HookedNetwork
from emberline.settings import Settings
from tests.gpu.steps import scattered_tables, step_of
from tests.support.architectures import PACKED
from tests.support.models import Driver, save_tiny

pytestmark = pytest.mark.gpu

ONE_LAYER = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}


def load(folder, device, **settings):
    usual = {"model": str(folder), "device": str(device), "kv_cache_mb": 1, "max_running": 2}
    return loading.load_model(Settings(**usual | settings))


def check_against_plain_torch(folder, device, monkeypatch, dtype, **settings):
    tuned = load(folder, device, dtype=dtype, **settings).runner.network
    with monkeypatch.context() as patch:
        patch.setattr("emberline.model.torch.gpu.serves", lambda *_: False)
        patch.setattr(loading.cpu, "serves", lambda *_: False)
        plain = load(folder, device, dtype="float32", **settings).runner.network
    assert type(plain) in (LeanDecoder, HookedNetwork)
    tables = scattered_tables([21, 6], random.Random(0))
    for step in (step_of(spans, tables) for spans in ([(0, 20), (0, 5)], [(20, 21), (5, 6)])):
        with torch.inference_mode():
            expected = plain(step)
            with monkeypatch.context() as patch:  # so that no matrix is unpacked by torch
                patch.delattr("emberline.model.torch.quantised.linear")
                patch.delattr("emberline.model.transformers.parameters.unpack")
                logits = tuned(step).float()
        error = (logits - expected).norm() / expected.norm()
        assert error < (1e-4 if dtype == "float32" else 1e-2)
    return tuned


def check_lean(*given, **settings):
    tuned = check_against_plain_torch(*given, **settings)
    assert type(tuned).__name__ == "GraphedNetwork"
    assert isinstance(tuned.eager._weights.layers[0].down.weight, Quantised)
    return tuned.eager


def test_int4_with_biases_and_an_int8_embedding(device, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "qwen2", **ONE_LAYER, head_dim=16)
    decoder = check_lean(folder, device, monkeypatch, "float16", quantize="int4")
    assert decoder._weights.embedding.kind == "int8"
    assert len(decoder._attention_inputs[0]) == len(decoder._mlp_inputs[0]) == 1


@pytest.mark.slow
def test_matrices_that_cannot_be_joined(device, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "qwen2", **ONE_LAYER, head_dim=24)  # K ends within a panel
    decoder = check_lean(folder, device, monkeypatch, "float32", quantize="int8")
    assert len(decoder._attention_inputs[0]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_a_published_format(device, tmp_path, monkeypatch, kind):
    save_random(tmp_path, TINY, device, kind)
    check_lean(tmp_path, device, monkeypatch, "float16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "network"),
    [
        ("gemma2", "float16", "GraphedNetwork"),
        ("mixtral", "float32", "HookedNetwork"),  # the host routes tokens to quantised experts
        ("gpt_oss", "float32", "HookedNetwork"),
    ],
)
def test_a_hooked_model(device, tmp_path, monkeypatch, name, dtype, network):
    from emberline.model.torch.gpu import products

    multiply, kinds = products._multiply, set()

    def noting_the_kind(rows, weight, *given, **named):
        kinds.add(weight.kind)
        return multiply(rows, weight, *given, **named)

    monkeypatch.setattr(products, "_multiply", noting_the_kind)
    folder = save_tiny(tmp_path, name, **PACKED[name] | ONE_LAYER | {"layer_types": ["sliding_attention"]})
    tuned = check_against_plain_torch(folder, device, monkeypatch, dtype, quantize="int4")
    assert (type(tuned).__name__, kinds) == (network, {"int4", "int8"})
    assert type(getattr(tuned, "eager", tuned)._pools.full).__name__ == "TritonPool"


@pytest.mark.slow
def test_a_wrong_product_gives_way_to_plain_torch(device, tmp_path, monkeypatch, caplog):
    from emberline.model.torch.gpu import products

    multiply = products._multiply
    monkeypatch.setattr(products, "_multiply", lambda *given, **named: multiply(*given, **named).roll(1, 1))
    save_random(tmp_path, TINY, device, "int4")
    model = load(tmp_path, device, dtype="float16")
    assert type(model.runner.network) is LeanDecoder
    assert "away from plain torch" in caplog.text
    driver = Driver(model.runner, model.limits)
    assert len(driver.finish(driver.add([5, 6, 7], 3))[0]) == 3


@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize("network", ["GraphedNetwork", "LeanDecoder"])
def test_a_model_of_real_size_fills_the_card_and_serves_a_crowd(
    gpu_dtype, device, tmp_path, caplog, monkeypatch, kind, network
):
    gc.collect()  # the pool of the last such model
    if network == "LeanDecoder":
        monkeypatch.setattr("emberline.model.torch.gpu.decoder.product", lambda *_: 1 / 0)
    save_random(tmp_path, SMALL, device, kind)
    model = loading.load_model(Settings(model=str(tmp_path)))
    assert type(model.runner.network).__name__ == network
    driver = Driver(model.runner, model.limits)
    crowd = [driver.add([seed] * 100, 4) for seed in range(256)]
    driver.finish(crowd[-1])
    assert {sequence.finish_reason for sequence in crowd} == {"length"}
    assert "out of memory" not in caplog.text
