"""What is counted when a model is sized. `test_deploy.py` has the sizes that a dry run chooses."""

import pytest
import torch

from emberline.model.forecast import forecast
from emberline.model.spec.size import measure_model
from emberline.model.torch.stored import StoredTensors
from emberline.protocol.errors import SetupError
from emberline.settings import Settings
from tests.infra.cloud import llama_of, model_of
from tests.support.architectures import PACKED
from tests.support.models import copy_tiny
from tests.support.processes import SMOL
from tests.support.published import FORMATS, MXFP4, WIDE, publish

MODELS = {"llama": WIDE | {"vocab_size": 256}, "gpt_oss": WIDE | PACKED["gpt_oss"] | {"vocab_size": 256}}


def test_an_embedding_model_keeps_no_caches(tmp_path):
    folder = model_of(tmp_path, 1.2, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
    settings = Settings(model=str(folder), context_length=32768)
    assert measure_model(settings).least_caches(settings, on_gpu=False) == 8 * 2**30
    (folder / "modules.json").write_text("[]")
    assert measure_model(settings).least_caches(settings, on_gpu=False) == 0


@pytest.mark.parametrize(("options", "itemsize"), [({}, 2), ({"tuned": False}, 4), ({"dtype": "float32"}, 4)])
def test_only_the_c_kernels_keep_kv_in_16_bits_on_a_cpu(tmp_path, options, itemsize):
    settings = Settings(model=str(llama_of(tmp_path / "m", 32)), context_length=8192, **options)
    token = 32 * 2 * 8 * 128 * itemsize
    assert forecast(settings).costs.token == token
    assert measure_model(settings).least_caches(settings, on_gpu=False) == 8192 * token


def held(folder, dtype, quantize=None):
    stored, cpu = StoredTensors(folder, quantize), torch.device("cpu")
    values = (stored.read(name, cpu, dtype) for name in stored.shapes)
    return sum(each.nbytes for value in values for each in (value if isinstance(value, list) else [value]))


@pytest.mark.parametrize("name", [*FORMATS, "mxfp4"])
def test_published_weights_are_counted_as_they_are_held(tmp_path, name):
    family = "gpt_oss" if name == "mxfp4" else "llama"
    publish(folder := copy_tiny(tmp_path / "model", family, MODELS[family]), FORMATS.get(name, MXFP4))
    settings = Settings(model=str(folder), dtype="bfloat16")
    estimates = [measure_model(settings).loaded(2), forecast(settings).weight_bytes]
    # What is left out, such as a scale for each row, is a few percent only of so narrow a model.
    assert estimates == pytest.approx([held(folder, torch.bfloat16)] * 2, rel=0.04)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("family", MODELS)
def test_rounded_weights_are_counted_exactly(tmp_path, family, kind):
    config = MODELS[family] | {"vocab_size": 250}  # which is padded
    folder = copy_tiny(tmp_path / "model", family, config)
    size = measure_model(settings := Settings(model=str(folder), quantize=kind))
    assert size.loaded(2) == held(folder, torch.bfloat16, kind)
    assert size.stored == size.on_cpu(tuned=True) == held(folder, torch.float32, kind)
    assert forecast(settings).weight_bytes == size.stored


def test_the_c_decoder_widens_the_vectors_of_a_16_bit_model():
    settings = Settings(model=SMOL, quantize="int4")
    matrices = (106_168_320 * 18) // 32 + (28_311_552 * 66) // 64
    assert forecast(settings).weight_bytes == matrices + 4 * 61 * 576


def test_the_hub_and_s3_are_asked_only_for_headers(aws, baked):
    for path in baked.iterdir():
        with path.open("rb") as file:
            aws.s3.put_object(Bucket=aws.bucket, Key=path.name, Body=file.read(2**16))
    places = (str(baked), SMOL, f"s3://{aws.bucket}")
    sizes = {measure_model(Settings(model=place, quantize="int4")).stored for place in places}
    assert sizes == {StoredTensors(baked, "int4").bytes_in(None)}


def test_a_damaged_header_is_named(tmp_path):
    (model_of(tmp_path, 1e-6) / "model-0.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"the header of model\.safetensors is damaged"):
        measure_model(Settings(model=str(tmp_path), quantize="int8"))


def test_fp8_that_is_left_to_transformers_is_counted_unpacked(tmp_path):
    model = str(model_of(tmp_path, 8, quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0"}))
    ours, theirs = Settings(model=model), Settings(model=model, upstream_command="vllm serve --port {port}")
    assert [measure_model(each).loaded(2) for each in (ours, theirs)] == [16 * 10**9, 8 * 10**9]


def test_another_engine_keeps_quantised_weights_packed(tmp_path):
    model = str(model_of(tmp_path, 13, quantization_config={"quant_method": "mxfp4"}))
    settings = Settings(model=model, upstream_command="vllm serve --port {port}")
    assert measure_model(settings).loaded(2) == 13 * 10**9
