"""Quantised checkpoints on the lean path, against the unquantised model that has the same weights."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from emberline.model import cpu
from emberline.model.loading import load_model
from emberline.model.spec import memory_budget
from emberline.model.spec.config import LeanConfig
from emberline.model.spec.quantisation import baked_config
from emberline.model.torch.quantised import Quantised, product
from emberline.model.torch.weights import Checkpoint, joined
from emberline.settings import Settings
from tests.emberline.model.test_loading import edit
from tests.emberline.model.test_wrong_models import bake_beside, refusal, rewrite
from tests.emberline.model.torch.test_stored import CPU, bake
from tests.support import published
from tests.support.architectures import PACKED, WRAPPERS
from tests.support.models import Driver, copy_tiny, save_tiny, stock_greedy
from tests.support.processes import SMOL
from tests.support.published import FORMATS, WIDE, publish, unpublish
from tests.support.scripted import smol_tokenizer

QUICK = ("fp8/block", "modelopt", "compressed/int8-channel", "awq", "gptq/int4", "gptq/int4-ordered")


@pytest.fixture
def folder(tmp_path):
    return copy_tiny(tmp_path / "model", "qwen2", WIDE | {"tie_word_embeddings": True})


def start(folder, **settings):
    return load_model(Settings(**{"model": str(folder), "kv_cache_mb": 1, "dtype": "float32"} | settings))


def greedy(model, prompt, count):
    driver = Driver(model.runner, model.limits)
    return driver.finish(driver.add(prompt, count))


def answer(folder, **settings):
    model = start(folder, **settings)
    assert type(model.runner.network).__name__ in ("NativeDecoder", "LeanDecoder")
    return greedy(model, list(range(5, 25)), 4)


def check_against_unquantised(folder, form):
    meant = publish(folder, form)
    tokens, logprobs = answer(folder)
    unpublish(folder, meant)
    assert answer(folder) == (tokens, pytest.approx(logprobs, abs=2e-4))


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=() if form in QUICK else pytest.mark.slow) for form in FORMATS]
)
def test_a_published_model_answers_as_its_weights_say(tmp_path, form):
    check_against_unquantised(copy_tiny(tmp_path / "model", "llama", WIDE), form)


def test_so_it_does_without_the_kernels(folder, monkeypatch):
    monkeypatch.setattr(cpu, "_load", lambda: None)
    check_against_unquantised(folder, "gptq/int4-ordered")


def test_ministral_3_in_fp8_is_lean_inside_its_image_wrapper(tmp_path, monkeypatch):
    monkeypatch.setattr("emberline.model.lean._image_reader", lambda *_: None)
    text = WIDE | PACKED["ministral3"] | {"model_type": "ministral3", "sliding_window": None}
    config = WRAPPERS["mistral3"] | {"text_config": text}
    folder = copy_tiny(tmp_path / "model", "mistral3", config, AutoModelForImageTextToText)
    check_against_unquantised(folder, "fp8/tensor")


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_baked_model_answers_as_one_that_is_rounded_at_load(folder, kind):
    weights = Checkpoint(folder, LeanConfig.read(folder), kind).mapped()
    assert weights.head is weights.embedding
    assert (weights.head.kind, weights.layers[0].down.weight.kind) == ("int8", kind)
    baked = bake(folder, folder.parent / "baked", kind)
    assert answer(folder, quantize=kind) == answer(baked) == answer(baked, quantize=kind) != answer(folder)


@pytest.mark.parametrize("tuned", [True, False])
def test_quantised_weights_are_not_rounded_again(folder, tuned):
    publish(folder, "awq")
    assert "already quantised (awq int4)" in refusal(lambda: start(folder, quantize="int4", tuned=tuned))


@pytest.mark.parametrize("action", [start, bake_beside])
def test_a_newer_baked_format_asks_for_an_upgrade(folder, action):
    edit(folder / "config.json", quantization_config=baked_config("int4") | {"version": 2})
    assert "version 2) that this Emberline does not read. Upgrade" in refusal(action, folder)


@pytest.mark.parametrize("tuned", [True, False])
def test_fp8_is_not_served_without_its_scales(folder, tuned):
    publish(folder, "fp8/block")
    rewrite(folder, lambda tensors: {name: each for name, each in tensors.items() if "scale" not in name})
    assert "(missing: model.layers.0." in refusal(lambda: start(folder, tuned=tuned))
    edit(folder / "config.json", quantization_config=None)
    assert "does not say how it is scaled" in refusal(lambda: start(folder, tuned=tuned))


def leaves(value):
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [] if value is None else [value]


@pytest.mark.parametrize(("form", "quantize"), [("awq", None), ("fp8/block", None), (None, "int4")])
def test_the_check_of_memory_counts_what_is_held(folder, monkeypatch, form, quantize):
    if form:
        publish(folder, form)
    counted = []
    monkeypatch.setattr(memory_budget, "check_weights_fit", lambda needed, *_: counted.append(needed))
    held = start(folder, quantize=quantize, dtype="bfloat16").runner.network._weights
    assert counted == [sum(each.nbytes for each in leaves([held.embedding, held.norm, held.layers]))]


def neighbours(folder, quantize=None):
    layer = Checkpoint(folder, LeanConfig.read(folder), quantize).copied(CPU, torch.float32).layers[1]
    return (layer.query, layer.key, layer.value), (layer.gate, layer.up)


@pytest.mark.parametrize("form", [None, "fp8/tensor", "awq", "gptq/int4-ordered"])
def test_quantised_neighbours_join_without_a_copy(folder, form):
    if form:
        publish(folder, form)
    rows = torch.randn(3, WIDE["hidden_size"])
    for parts in neighbours(folder, None if form else "int4"):
        whole = joined(*parts)
        torch.testing.assert_close(
            product(rows, *whole), torch.cat([product(rows, *each) for each in parts], 1)
        )
        last, tail = parts[-1].weight.codes, whole.weight.codes[-len(parts[-1].weight.codes) :]
        assert tail.data_ptr() == last.data_ptr()


@pytest.mark.parametrize(
    ("form", "names", "config"),
    [
        (published.gptq(4, 32, ordered="own"), None, {}),
        ("awq", r"(q|gate|up)_proj\.weight", {}),
        ("fp8/tensor", None, {"head_dim": 12}),
    ],
    ids=["orders", "kinds", "padding"],
)
def test_neighbours_that_differ_do_not_join(tmp_path, form, names, config):
    publish(folder := copy_tiny(tmp_path / "model", "qwen2", WIDE | config), form, names)
    attention, mlp = neighbours(folder)
    assert joined(*attention) is None
    assert isinstance(joined(*mlp).weight, Quantised)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_the_real_model_knows_paris_in_every_format(tmp_path, form):
    source = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    for path in [*source.glob("*.json"), source / "model.safetensors"]:
        shutil.copyfile(path, tmp_path / path.name)
    stock = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    stock.load_state_dict(publish(tmp_path, form), strict=False)  # its tied head is not stored
    exact, usual = (start(tmp_path, kv_cache_mb=16, dtype=dtype) for dtype in ("float32", "auto"))
    (tmp_path / "model.safetensors").unlink()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = smol_tokenizer().apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = stock_greedy(stock, prompt, 8)
    assert greedy(exact, prompt, 8) == (tokens, pytest.approx(logprobs, abs=1e-3))
    assert "Paris" in exact.tokenizer.decode(tokens)
    assert "Paris" in usual.tokenizer.decode(greedy(usual, prompt, 8)[0])


PEAK_OF_LOADING = """
import re, sys
import transformers.models.llama.modeling_llama, emberline.model.transformers.loading
from emberline.model.loading import load_model
from emberline.settings import Settings

def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

before = kilobytes("VmRSS")
load_model(Settings.model_validate_json(sys.argv[1]))
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("form", ["awq", None])
def test_loading_never_holds_the_whole_model_in_16_bits(tmp_path, form, tuned):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
    save_tiny(tmp_path, "llama", WIDE | sizes, stored_as=torch.bfloat16)
    layers, in_16_bits = 24, (tmp_path / "model.safetensors").stat().st_size
    if form:
        publish(tmp_path, form)
    edit(tmp_path / "config.json", num_hidden_layers=layers)
    rewrite(
        tmp_path,
        lambda tensors: {
            name.replace(".0.", f".{at}."): each.clone()
            for name, each in tensors.items()
            for at in range(layers)
        },
    )
    settings = Settings(model=str(tmp_path), kv_cache_mb=8, tuned=tuned, quantize=None if form else "int4")
    command = [sys.executable, "-c", PEAK_OF_LOADING, settings.model_dump_json(exclude_unset=True)]
    peak = int(subprocess.check_output(command))
    (tmp_path / "model.safetensors").unlink()
    assert peak < 0.6 * layers * in_16_bits
