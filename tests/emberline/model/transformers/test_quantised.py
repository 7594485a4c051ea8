"""Quantised models in transformers' modules, against stock transformers holding the unpacked weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GptOssConfig,
    Mxfp4Config,
)

from emberline.model.bake import bake
from emberline.model.forecast import forecast
from emberline.model.loading import load_model
from emberline.model.spec.quantisation import SPAN, rounded_kind
from emberline.model.torch.quantised import Quantised
from emberline.model.torch.rounding import quantise
from emberline.model.transformers.loading import load_image_encoder
from emberline.model.transformers.parameters import QuantisedExperts, QuantisedWeight
from emberline.protocol.errors import SetupError
from emberline.settings import Settings
from tests.emberline.model.test_loading import edit
from tests.emberline.model.transformers.test_image_encoder import SHOWN, two_pictures
from tests.support.architectures import PACKED, WRAPPERS
from tests.support.models import TINY, Driver, save_tiny, stock_greedy
from tests.support.processes import SMOL
from tests.support.published import FORMATS, MXFP4, publish, unpublish
from tests.support.scripted import smol_tokenizer

TOLERANCE = 2e-4  # absolute, on logprobs, in float32
PROMPT = list(range(3, 40))
WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = PACKED | {
    "gpt_neox": {"num_key_value_heads": 4},
    "granitemoe": EXPERTS,
    "falcon": {},  # multiplies by `weight.T` itself
    "llama4_text": EXPERTS | {"head_dim": 16, "intermediate_size_mlp": 64},
    "mamba": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe/narrow": PACKED["qwen3_moe"] | {"moe_intermediate_size": 48},  # `down_proj` cannot be packed
}
del FAMILIES["gpt2/scaled-by-layer"]
slow = pytest.mark.slow


def cases(every, quick):
    return [pytest.param(each, marks=() if each in quick else slow) for each in every]


def make(folder, name, **config):
    if name not in WRAPPERS:
        save_tiny(folder, name.split("/")[0], TINY | WIDE, **FAMILIES[name] | config)
        return folder
    config = WRAPPERS[name] | {"text_config": WRAPPERS[name]["text_config"] | WIDE}
    if name.startswith("qwen"):
        config["vision_config"] = config["vision_config"] | {"out_hidden_size": WIDE["hidden_size"]}
    save_tiny(folder, name, config, AutoModelForImageTextToText)
    return folder


def start(folder, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("a model in a folder must load offline"))
        usual = {"device": "cpu", "dtype": "float32", "kv_cache_mb": 8}
        return load_model(Settings(model=str(folder), **usual | settings))


def modules_of(model):
    return model.runner.network._model.func if hasattr(model.runner, "network") else model.runner._model


def bytes_held(model):
    matrices = []
    for each in modules_of(model).parameters():
        if isinstance(each, QuantisedExperts):
            matrices += [matrix for expert in each.experts for matrix in expert]
        else:
            matrices.append(each.matrix if isinstance(each, QuantisedWeight) else each)
    # A tied head may be a second parameter on the same memory.
    by_address = {(each.codes if isinstance(each, Quantised) else each).data_ptr(): each for each in matrices}
    return sum(each.nbytes for each in by_address.values())


def rounded(folder, asked):
    """Every tensor as `--quantize` means it."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    is_turned = config["model_type"] == "gpt_oss"
    for name, weight in tensors.items():
        if not (kind := rounded_kind(config, name, weight.shape, asked)):
            continue
        if weight.dim() == 2:
            tensors[name] = quantise(weight, kind).unpacked()
        else:
            whole = torch.stack([quantise(each.T if is_turned else each, kind).unpacked() for each in weight])
            tensors[name] = whole.mT if is_turned else whole
    return tensors


def stock_with(folder, tensors, kind=None):
    unpublish(plain := shutil.copytree(folder, folder.with_name("plain")), tensors)
    sees = "vision_config" in json.loads((plain / "config.json").read_text())
    kind = kind or (AutoModelForImageTextToText if sees else AutoModelForCausalLM)
    return kind.from_pretrained(plain, dtype="float32", attn_implementation="eager")


def check(model, stock):
    driver = Driver(model.runner, model.limits)
    driver.add(PROMPT[::-1][:9], 3)
    tokens, logprobs = driver.finish(driver.add(PROMPT, 4))
    expected_tokens, expected_logprobs = stock_greedy(stock, PROMPT, 4)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=TOLERANCE)


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.mark.parametrize(
    "name",
    cases(
        [name for name in [*FAMILIES, *WRAPPERS] if name != "llama4_text"],
        ["gemma4_text", "gpt_oss", "granitemoe", "falcon", "qwen3_5_moe", "qwen3_moe/narrow"],
    ),
)
def test_a_family_rounded_at_load(folder, name):
    is_lean = name.split("/")[0] in ("llama", "ministral3", "mistral", "mistral3", "qwen2", "qwen3")
    model = start(make(folder, name), quantize="int4", tuned=not is_lean)
    stock = stock_with(folder, rounded(folder, "int4"))
    check(model, stock)
    of_images = sum(each.nbytes for name, each in stock.named_parameters() if "vision_tower" in name)
    assert bytes_held(model) - of_images < 0.6 * (4 * stock.num_parameters() - of_images)


@pytest.mark.parametrize("form", cases(FORMATS, ["awq", "fp8/block", "gptq/int4", "compressed/int4-ordered"]))
def test_a_published_format_with_experts_stored_one_by_one(folder, form):
    stock = stock_with(folder, publish(make(folder, "mixtral", intermediate_size=256), form))
    check(model := start(folder), stock)
    assert (
        bytes_held(model)
        < {"int4": 0.25, "int8": 0.35, "fp8": 0.35}[FORMATS[form].kind] * 4 * stock.num_parameters()
    )


@pytest.mark.parametrize(
    "name", cases(["gemma3", "gemma4_text", "lfm2_moe", "qwen3_5", "qwen3_5_moe"], ["gemma3"])
)
def test_a_family_published_in_fp8(folder, name):
    stock = stock_with(folder, publish(make(folder, name), "fp8/block"))
    check(model := start(folder), stock)
    stored = load_file(folder / "model.safetensors").values()
    small = [each for each in stored if each.dtype == torch.float8_e4m3fn and each.shape[-1] % SPAN == 0]
    in_fp8 = sum(each.numel() for each in small)
    assert bytes_held(model) < 4 * (stock.num_parameters() - in_fp8) + 1.2 * in_fp8


@pytest.mark.parametrize("settings", [{}, {"tuned": False}, {"device_map": "auto"}], ids=str)
def test_mxfp4_against_transformers_own_unpacking(folder, settings):
    publish(make(folder, "gpt_oss"), MXFP4)  # its `down_proj` is square, so no shape shows a transposition
    unpacks = Mxfp4Config(dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", quantization_config=unpacks)
    check(model := start(folder, **settings), stock.float())
    kept = modules_of(model).model.layers[0].mlp.experts.down_proj
    assert "device_map" in settings or [each.kind for (each,) in kept.experts] == ["fp4"] * 4


@pytest.mark.parametrize("name", cases(["gpt_oss", "gemma3", "granitemoe", "qwen3_moe"], ["gpt_oss"]))
def test_a_baked_model(folder, name):
    bake(Settings(model=str(make(folder, name)), quantize="int8"), str(baked := folder.with_name("baked")))
    stock = stock_with(folder, rounded(folder, "int8"))
    check(model := start(baked), stock)
    assert bytes_held(model) < 0.6 * 4 * stock.num_parameters()


def test_fp8_with_a_device_map_is_unpacked(folder):
    stock = stock_with(folder, publish(make(folder, "qwen3_moe"), "fp8/block"))
    check(start(folder, device_map="auto"), stock)


def test_experts_that_cannot_be_packed_are_not_rounded_and_count_in_full(folder):
    model = start(make(folder, "llama4_text"), quantize="int4")
    whole = {name: each for name, each in load_file(folder / "model.safetensors").items() if each.dim() == 3}
    check(model, stock_with(folder, rounded(folder, "int4") | whole))
    assert forecast(Settings(model=str(folder), device="cpu", quantize="int4")).weight_bytes == bytes_held(
        model
    )


def test_awq_that_scales_activations_is_left_to_transformers(folder):
    publish(make(folder, "gpt_neox"), "awq", r"(dense\w*|query_key_value)\.weight$")
    rewrite(folder, lambda tensors: tensors | {"gpt_neox.layers.0.mlp.act.scales": torch.ones(64)})
    with pytest.raises(SetupError, match="gptqmodel"):
        start(folder)


@pytest.mark.parametrize("is_stored_twice", [False, True])
def test_a_tied_head_is_held_once(folder, is_stored_twice):
    make(folder, "gemma")
    if is_stored_twice:
        rewrite(folder, lambda each: each | {"lm_head.weight": each["model.embed_tokens.weight"].clone()})
    modules = modules_of(start(folder, quantize="int4"))
    assert modules.lm_head.weight is modules.model.embed_tokens.weight
    assert modules.lm_head.weight.matrix.kind == "int8"


@pytest.mark.parametrize("name", cases(["gemma4", "gpt_oss", "qwen3_5_moe"], ["gpt_oss"]))
def test_nothing_is_unpacked_whole_while_it_loads_or_runs(folder, monkeypatch, name):
    make(folder, name)
    for kind in (Quantised, QuantisedWeight, QuantisedExperts):
        monkeypatch.setattr(kind, "unpacked", lambda _: pytest.fail("a whole matrix was unpacked"))
    model = start(folder, quantize="int4")
    driver = Driver(model.runner, model.limits)
    assert len(driver.finish(driver.add(PROMPT, 2))[0]) == 2


def test_the_memory_check_counts_what_is_held(folder, monkeypatch):
    asked = []
    monkeypatch.setattr("emberline.model.spec.memory_budget.check_weights_fit", lambda n, *_: asked.append(n))
    model = start(make(folder, "mixtral"), quantize="int4", tuned=False)
    assert asked == [bytes_held(model)]


def test_the_generation_config_is_read(folder):
    edit(make(folder, "olmo2") / "generation_config.json", eos_token_id=[7, 9])
    assert {7, 9} <= set(start(folder, quantize="int8").end_tokens)


EXPERT = "model.layers.1.block_sparse_moe.experts.3.w1"
QUERY = "model.layers.1.self_attn.q_proj"


def without(tensors, prefix):
    return {name: each for name, each in tensors.items() if not name.startswith(prefix)}


def copied(tensors, source, target):
    own = {name.replace(source, target): each.clone() for name, each in tensors.items() if source in name}
    return tensors | own


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda each: without(each, QUERY), f"missing: {QUERY}.weight"),
        (lambda each: without(each, EXPERT), "must be merged"),
        (lambda each: without(each, EXPERT.removesuffix("w1")), "mis-shaped: model.layers.1.mlp.experts"),
        (lambda each: copied(each, QUERY, "model.extra_proj"), "unused: model.extra_proj.weight"),
        (lambda each: copied(each, QUERY.replace("q_", "k_"), QUERY), f"mis-shaped: {QUERY}.weight"),
        (lambda each: each | {f"{QUERY}.bias": torch.ones(64)}, f"unused: {QUERY}.bias"),
    ],
)
def test_tensors_that_do_not_fit_stop_the_start(folder, change, fault):
    publish(make(folder, "mixtral"), "gptq/int4")
    rewrite(folder, change)
    with pytest.raises(SetupError, match=fault):
        start(folder)


def test_gptq_in_gpt2s_turned_layers_is_refused(folder):
    save_tiny(folder, "gpt2", TINY | WIDE)
    publish(folder, "gptq/int4-zeros", r"attn\.c_proj\.weight")
    with pytest.raises(SetupError, match="not supported in a Conv1D layer"):
        start(folder)


def test_quantize_with_a_device_map_is_refused(folder):
    with pytest.raises(SetupError, match="--quantize does not work with --device-map"):
        start(make(folder, "olmo2"), quantize="int8", device_map="auto")


@pytest.mark.parametrize("tuned", [True, False])
def test_quantised_weights_without_the_c_kernels_get_a_warning(folder, caplog, tuned):
    load_model(Settings(model=str(make(folder, "olmo2")), device="cpu", quantize="int8", tuned=tuned))
    assert ("slow in torch" in caplog.text) != tuned


def test_quantize_is_refused_if_it_would_do_nothing(folder):
    save_tiny(folder, "olmo2")  # its rows are no multiple of 32
    with pytest.raises(SetupError, match="finds no matrix to round"):
        start(folder, quantize="int8")


def test_code_that_changes_a_quantised_weight_is_refused():
    weight = QuantisedWeight.holding("head", quantise(torch.ones(16, 32), "int8"), torch.float32)
    for change in (lambda: weight.div_(2), lambda: weight.data.div_(2), lambda: weight.__setitem__(0, 1)):
        with pytest.raises(ValueError, match="changes head in place"):
            change()


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_an_embedding_model(folder, family):
    save_tiny(folder, family, TINY | WIDE, AutoModel)
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text('{"pooling_mode": "mean"}')
    model, stock = start(folder, quantize="int8"), stock_with(folder, rounded(folder, "int8"), AutoModel)
    expected = stock(torch.tensor([PROMPT])).last_hidden_state[0].mean(0)
    assert model.runner.embed([PROMPT])[0] == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert bytes_held(model) < 0.8 * 4 * stock.num_parameters()


@pytest.mark.parametrize("names", [None, r"_proj\.weight$"], ids=["text", "images too"])
def test_the_image_encoder_of_a_model_in_fp8(folder, names):
    stock = stock_with(folder, publish(make(folder, "mistral3"), "fp8/tensor", names))
    encoder = load_image_encoder(folder, torch.device("cpu"), torch.float32)
    found, expected = (
        each.model.get_image_features(**two_pictures("mistral3", 1), return_dict=True).pooler_output
        for each in (encoder, stock)
    )
    torch.testing.assert_close(found, expected)
    assert not encoder.model.language_model.layers


@slow
def test_a_picture_beside_quantised_text(folder):
    stock, pictures = stock_with(folder, publish(make(folder, "gemma3"), "awq")), two_pictures("gemma3", 1)
    model = start(folder)
    sequence = (driver := Driver(model.runner, model.limits)).add(SHOWN, 4)
    sequence.images = model.read_images._encoder(SHOWN, pictures, b"", lambda: pictures)
    assert driver.finish(sequence)[1] == pytest.approx(
        stock_greedy(stock, SHOWN, 4, **pictures)[1], abs=TOLERANCE
    )


def about_france():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    return smol_tokenizer().apply_chat_template(question, add_generation_prompt=True, return_dict=False)


@slow
@pytest.mark.parametrize(("kind", "megabytes"), [("int8", 145), ("int4", 95)])
def test_a_real_model_answers(monkeypatch, kind, megabytes):
    monkeypatch.setattr("emberline.model.loading.load_lean", lambda *_: None)
    model = load_model(Settings(model=SMOL, device="cpu", kv_cache_mb=32, quantize=kind))
    driver = Driver(model.runner, model.limits)
    assert "Paris" in model.tokenizer.decode(driver.finish(driver.add(about_france(), 8))[0])
    assert bytes_held(model) < megabytes * 10**6


def save_smol_as_gpt_oss(folder):
    """Each MLP becomes a layer's only expert, since no other family is published in MXFP4."""
    smol = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tensors, stated = smol.state_dict(), smol.config.to_dict()
    config = {name: stated[name] for name in [*TINY, "head_dim", "rms_norm_eps", "rope_parameters"]}
    config |= {"num_local_experts": 1, "num_experts_per_tok": 1, "attention_bias": False, "swiglu_limit": 1e9}
    GptOssConfig(**config, layer_types=["full_attention"] * len(smol.model.layers)).save_pretrained(folder)
    for layer in (f"model.layers.{at}." for at in range(len(smol.model.layers))):
        gate, up, down = (tensors.pop(f"{layer}mlp.{name}_proj.weight").T for name in ("gate", "up", "down"))
        # gpt-oss computes `gate * sigmoid(1.702 * gate) * (up + 1)`, with gate and up interleaved.
        own = {
            "mlp.experts.gate_up_proj": torch.stack([gate / 1.702, up], dim=2).flatten(1)[None],
            "mlp.experts.gate_up_proj_bias": torch.tensor([0.0, -1.0]).repeat(1, len(down)),
            "mlp.experts.down_proj": 1.702 * down[None],
            "mlp.experts.down_proj_bias": torch.zeros(1, len(up)),
            "mlp.router.weight": torch.zeros(1, len(up)),
            "mlp.router.bias": torch.zeros(1),
            "self_attn.sinks": torch.full([config["num_attention_heads"]], -1e4),
        }
        tensors |= {layer + name: each for name, each in own.items()}
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    smol_tokenizer().save_pretrained(folder)


@slow
def test_real_weights_in_mxfp4_know_paris(folder):
    save_smol_as_gpt_oss(folder)
    publish(folder, MXFP4)
    unpacks = Mxfp4Config(dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", quantization_config=unpacks)
    model = start(folder, kv_cache_mb=32)
    (folder / "model.safetensors").unlink()
    driver = Driver(model.runner, model.limits)
    tokens, logprobs = stock_greedy(stock.float(), about_france(), 8)
    assert driver.finish(driver.add(about_france(), 8)) == (tokens, pytest.approx(logprobs, abs=1e-3))
    assert "Paris" in model.tokenizer.decode(tokens)
