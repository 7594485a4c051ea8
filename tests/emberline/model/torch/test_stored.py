"""Each format is written by `tests.support.published`, and must read back as the weights that it means."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from emberline.model.spec.quantisation import baked_config
from emberline.model.torch import stored as stored_module
from emberline.model.torch.baked import as_baked
from emberline.model.torch.quantised import Quantised
from emberline.model.torch.rounding import quantise
from emberline.model.torch.stored import StoredTensors
from tests.emberline.model.test_wrong_models import rewrite
from tests.support import published
from tests.support.published import FORMATS, MXFP4, publish

CPU = torch.device("cpu")
LAYER = "model.layers.0.mlp.up_proj"
UP, EXPERTS, HEAD = f"{LAYER}.weight", "model.layers.0.mlp.experts.gate_up_proj", "lm_head.weight"


def save(folder, shapes=None, model_type="llama"):
    torch.manual_seed(0)
    shapes = shapes or {UP: (136, 192), HEAD: (21, 64), "model.norm.weight": (64,)}
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    if UP in tensors:
        tensors[UP][3].abs_()  # so that some zero points are 0
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return tensors


def shapes_of(tensors):
    return {name: tuple(each.shape) for name, each in tensors.items()}


@pytest.mark.parametrize("form", FORMATS)
def test_a_published_matrix_stays_small_and_is_exact(tmp_path, form):
    original = save(tmp_path)
    meant, stored = publish(tmp_path, form), StoredTensors(tmp_path)
    matrix = stored.read(UP, CPU)
    assert {name: each for name, each in stored.shapes.items() if not stored.is_spare(name)} == shapes_of(
        meant
    )
    assert (matrix.kind, matrix.nbytes) == (FORMATS[form].kind, stored.bytes_in(torch.float32, [UP]))
    assert (matrix.order is not None) == form.endswith(("ordered", "short-group"))
    assert torch.equal(matrix.unpacked(), meant[UP])
    assert (meant[UP] - original[UP]).norm() < 0.15 * original[UP].norm()
    assert torch.equal(stored.read(HEAD, CPU), original[HEAD])


@pytest.mark.parametrize(
    ("form", "model_type"),
    [(MXFP4, "gpt_oss"), (published.fp8([32, 32]), "qwen3_5_moe"), (published.fp8([32, 32]), "qwen3_vl_moe")],
)
def test_fused_experts_are_a_matrix_each(tmp_path, form, model_type):
    save(tmp_path, {EXPERTS: (3, 64, 96)}, model_type)
    meant, stored = publish(tmp_path, form)[EXPERTS], StoredTensors(tmp_path)
    experts = stored.read(EXPERTS, CPU)
    assert stored.shapes == {EXPERTS: (3, 64, 96)}
    assert stored.bytes_in(None) == sum(each.nbytes for each in experts)
    unpacked = torch.stack([each.unpacked() for each in experts])
    assert torch.equal(unpacked, meant if model_type == "qwen3_5_moe" else meant.mT)


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (published.fp8([16, 16]), (40, 64)),
        (published.fp8(), (40, 48)),
        (published.awq(16), (40, 64)),
        (published.gptq(4, 16, symmetric=False, ordered=True), (40, 64)),
        (published.compressed("int4", "channel", packed=True), (40, 44)),
    ],
)
def test_groups_that_the_descriptor_cannot_hold_are_unpacked(tmp_path, form, shape):
    save(tmp_path, {UP: shape})
    meant, stored = publish(tmp_path, form)[UP], StoredTensors(tmp_path)
    matrix = stored.read(UP, CPU)
    assert (stored.is_quantised(UP), stored.bytes_in(None)) == (False, 2 * meant.numel())
    assert torch.equal(matrix, meant.to(matrix.dtype))


def test_uneven_groups_are_unpacked(tmp_path):
    save(tmp_path)
    meant = publish(tmp_path, "gptq/int4")[UP]
    uneven = (torch.arange(192) // 32).int().index_fill(0, torch.tensor(32), 0)
    rewrite(tmp_path, lambda tensors: tensors | {f"{LAYER}.g_idx": uneven})
    is_same = StoredTensors(tmp_path).read(UP, CPU) == meant.half()
    assert is_same.all(0).tolist() == [at != 32 for at in range(192)]


def without(name):
    return lambda tensors: {key: each for key, each in tensors.items() if key != name}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name]).contiguous()}


@pytest.mark.parametrize(
    ("form", "damage", "fault"),
    [
        ("fp8/block", without(f"{UP}_scale_inv"), f"missing: {UP}_scale"),
        ("fp8/block", changed(f"{UP}_scale_inv", lambda each: each[:1]), r"is \[1, 2\] and not \[2, 2\]"),
        ("fp8/block", changed(f"{UP}_scale_inv", lambda each: each.byte()), "mis-typed"),
        ("fp8/block", changed(f"{UP}_scale_inv", lambda each: each / 0), "not a finite number"),
        ("fp8/block", changed(UP, lambda each: (each.float() * torch.nan).to(each.dtype)), "not a number"),
        ("fp8/tensor", changed(UP, lambda each: each.bfloat16()), f"unused: {UP}_scale_inv"),
        ("fp8/tensor", changed(UP, lambda each: each.to(torch.float8_e5m2)), f"unused: {UP}_scale_inv"),
        ("fp8/tensor", changed(UP, lambda each: each.view(torch.int8)), f"{UP} is I8"),
        ("modelopt", lambda tensors: tensors | {f"{UP}_scale_inv": torch.ones(1)}, f"unused: {UP}_scale"),
        ("compressed/int4-packed-zeros", without(f"{UP}_zero_point"), f"missing: {UP}_zero_point"),
        ("compressed/int4-ordered", without(f"{UP}_g_idx"), f"missing: {UP}_g_idx"),
        ("compressed/int4-packed", changed(f"{UP}_shape", lambda each: each * 2), f"mis-shaped: {UP}_packed"),
        ("compressed/int4-bytes-zeros", changed(UP, lambda each: each * 3), "more than 4 bits"),
        ("awq", changed(f"{LAYER}.scales", torch.t), f"mis-shaped: {LAYER}.scales"),
        ("awq", lambda tensors: tensors | {UP: torch.ones(136, 192)}, f"unused: {UP}"),
        ("gptq/int4", without(f"{LAYER}.qzeros"), f"missing: {LAYER}.qzeros"),
        ("gptq/int4", without(f"{LAYER}.qweight"), f"unused: {LAYER}.g_idx"),
        ("gptq/int4-ordered", changed(f"{LAYER}.g_idx", lambda each: each - 1), "a group that has no scale"),
        ("awq", changed(HEAD, lambda each: each.to(torch.float8_e4m3fn)), "does not say how it is scaled"),
    ],
)
def test_parts_that_do_not_fit_are_named(tmp_path, form, damage, fault):
    save(tmp_path)
    publish(tmp_path, form)
    rewrite(tmp_path, damage)
    with pytest.raises(ValueError, match=fault):
        StoredTensors(tmp_path).read(UP, CPU)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("weight", [torch.nan, -torch.inf, 1e8])
def test_a_weight_that_cannot_be_rounded_is_named(tmp_path, kind, weight):
    save(tmp_path)
    rewrite(tmp_path, changed(UP, lambda each: each.bfloat16().index_fill(1, torch.tensor(5), weight)))
    with pytest.raises(ValueError, match=f"{UP} holds a weight that is too large, or not a number"):
        StoredTensors(tmp_path, kind).read(UP, CPU)


def test_only_the_scales_of_activations_are_dropped(tmp_path):
    save(tmp_path)
    publish(tmp_path, "fp8/tensor")
    extra = [f"{LAYER}.input_scale", "model.experts.down_proj_activation_scale", "model.correct_output_scale"]
    rewrite(tmp_path, lambda tensors: tensors | {name: torch.ones(1) for name in extra})
    assert [name in StoredTensors(tmp_path).shapes for name in extra] == [False, False, True]


def test_only_a_bias_of_zeros_is_spare(tmp_path):
    save(tmp_path)
    publish(tmp_path, "gptq/int4")
    assert StoredTensors(tmp_path).is_spare(f"{LAYER}.bias")
    rewrite(tmp_path, changed(f"{LAYER}.bias", lambda each: each + 1))
    assert not StoredTensors(tmp_path).is_spare(f"{LAYER}.bias")


def bake(source, folder, kind, damage=lambda tensors, metadata: None):
    stored, tensors, metadata = StoredTensors(source, kind), {}, {}
    for name in stored.shapes:
        own_tensors, own_metadata = as_baked(name, stored.read(name, CPU))
        tensors, metadata = tensors | own_tensors, metadata | own_metadata
    damage(tensors, metadata)
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", metadata)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": baked_config(kind)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rounding_at_load_and_baking_give_the_same_matrices(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stored_module, "_NUMBERS_AT_ONCE", 32 * 192)
    original = save(tmp_path, {UP: (136, 192), HEAD: (21, 64), EXPERTS: (3, 64, 96)}, "gpt_oss")
    expected = [quantise(original[UP], kind), quantise(original[HEAD], "int8")]
    expected += [quantise(each.T, kind) for each in original[EXPERTS]]
    for stored in (StoredTensors(tmp_path, kind), StoredTensors(bake(tmp_path, tmp_path / "baked", kind))):
        matrices = [stored.read(UP, CPU), stored.read(HEAD, CPU), *stored.read(EXPERTS, CPU)]
        assert stored.shapes == shapes_of(original)
        assert stored.bytes_in(None) == sum(each.nbytes for each in matrices)
        assert [each.kind for each in matrices] == [each.kind for each in expected]
        assert all(map(torch.equal, map(Quantised.unpacked, matrices), map(Quantised.unpacked, expected)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors, metadata: metadata.pop(UP),
        lambda tensors, metadata: tensors.pop(f"{UP}.scales"),
        lambda tensors, metadata: tensors.pop(f"{UP}.codes"),
        lambda tensors, metadata: tensors.update({f"{UP}.scales": tensors[f"{UP}.scales"][1:]}),
        lambda tensors, metadata: metadata.update({UP: metadata[UP].replace("int4", "int8")}),
        lambda tensors, metadata: metadata.update({UP: metadata[UP].replace("136", "160")}),
        lambda tensors, metadata: metadata.update({UP: metadata[UP].replace("136", "136.0")}),
    ],
)
def test_a_damaged_baked_matrix_is_named(tmp_path, damage):
    save(tmp_path)
    with pytest.raises(ValueError, match=UP):
        StoredTensors(bake(tmp_path, tmp_path / "baked", "int4", damage))


def mapping_of(path):
    """The addresses at which this process maps the file, and how many of its bytes are resident."""
    lines = Path("/proc/self/smaps").read_text().partition(str(path))
    start, end = lines[0].rpartition("\n")[2].split()[0].split("-")
    return range(int(start, 16), int(end, 16)), 1024 * int(lines[2].partition("Rss:")[2].split()[0])


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
@pytest.mark.parametrize("form", [None, "fp8/tensor"])
def test_the_source_of_a_repacked_matrix_is_not_resident(tmp_path, form):
    save(tmp_path, {UP: (1024, 1024)})
    if form:
        publish(tmp_path, form)
    stored = StoredTensors(tmp_path, None if form else "int8")
    assert stored.read(UP, CPU).shape == (1024, 1024)
    assert mapping_of(tmp_path / "model.safetensors")[1] < 2**17


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_a_baked_matrix_is_mapped(tmp_path):
    save(tmp_path)
    matrix = StoredTensors(bake(tmp_path, tmp_path / "baked", "int4")).read(UP, CPU)
    addresses, _ = mapping_of(tmp_path / "baked/model.safetensors")
    assert all(each.data_ptr() in addresses for each in matrix.tensors.values())
