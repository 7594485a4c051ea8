"""What is foretold of a model agrees with what happens to it where neither torch nor transformers is."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from emberline.model.bake import bake
from emberline.model.cpu.needs import why_needs_torch
from emberline.settings import Settings
from tests.support.architectures import WRAPPERS
from tests.support.models import copy_tiny, save_tiny
from tests.support.published import WIDE, publish

HIDE = "import sys; sys.modules.update(torch=None, transformers=None)\n"
LOAD = """
import json
from emberline.model.cpu.needs import why_needs_torch
from emberline.model.loading import load_model
from emberline.model.spec import machine
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

def error_of(settings):
    try:
        load_model(settings)
    except SetupError as error:
        return str(error)

machine._GPU_DRIVERS = [sys.executable]  # as if a GPU were there
cases = {name: Settings(**each) for name, each in json.load(sys.stdin).items()}
print(json.dumps({name: [why_needs_torch(each), error_of(each)] for name, each in cases.items()}))
"""
# Each case's folder, its settings, and words of the reason.
CASES = {
    "plain": ("llama", {}, None),
    "exact": ("llama", {"dtype": "float32", "device": "cpu"}, None),
    "baked": ("baked", {"quantize": "int4"}, None),
    "untuned": ("llama", {"tuned": False}, "--no-tuned"),
    "spread": ("llama", {"device_map": "auto"}, "--device-map"),
    "narrow": ("llama", {"dtype": "bfloat16"}, "--dtype is bfloat16"),
    "cuda": ("llama", {"device": "cuda"}, "--device is cuda"),
    "unrounded": ("llama", {"quantize": "int4"}, "--quantize"),
    "published": ("fp8", {}, "(fp8) are repacked"),
    "other type": ("gpt2", {}, "model_type"),
    "images": ("images", {}, "reads images"),
    "embedding": ("embedding", {}, "embedding model"),
    "extra tensor": ("extra", {}, "tensor extra is not as expected"),
    "float64": ("float64", {}, "16 or 32 bits"),
    "tokenizer": ("regex", {}, "tokenizer"),
    "response_template": ("template", {}, "response_template"),
}


def without_torch(script, *arguments, **options):
    command = [sys.executable, "-c", HIDE + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("needs")
    for name in ("llama", "fp8", "embedding", "extra", "float64", "regex", "template"):
        copy_tiny(root / name, "llama", WIDE | {"vocab_size": 49152})
    bake(Settings(model=str(root / "llama"), quantize="int4"), str(root / "baked"))
    publish(root / "fp8", "fp8/tensor")
    copy_tiny(root / "gpt2", "gpt2")
    save_tiny(root / "images", "mistral3", {}, AutoModelForImageTextToText, **WRAPPERS["mistral3"])
    (root / "embedding/modules.json").write_text("[]")
    for name, tensors in {
        "extra": {"extra": torch.ones(2)},
        "float64": {"model.norm.weight": torch.ones(WIDE["hidden_size"], dtype=torch.float64)},
    }.items():
        save_file(load_file(root / "llama/model.safetensors") | tensors, root / name / "model.safetensors")
    for name, more in {
        "regex": {"fix_mistral_regex": True},
        "template": {"response_template": {"fields": {}}},
    }.items():
        path = root / name / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | more))
    return root


@pytest.fixture(scope="module")
def outcomes(models):
    cases = {name: {"model": str(models / folder), **more} for name, (folder, more, _) in CASES.items()}
    result = without_torch(LOAD, input=json.dumps(cases))
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_model_loads_without_torch_just_when_that_is_foretold(outcomes, name):
    (reason, error), words = outcomes[name], CASES[name][2]
    if words is None:
        assert (reason, error) == (None, None)
    else:
        assert words in reason
        assert f"because {reason}. Use the image's `cpu` target" in error


def test_of_weights_on_s3_only_the_headers_are_needed(aws, models):
    for path in (models / "baked").iterdir():
        body = path.read_bytes()[: 2**14 if path.suffix == ".safetensors" else None]
        aws.s3.put_object(Bucket=aws.bucket, Key=path.name, Body=body)
    assert why_needs_torch(Settings(model=f"s3://{aws.bucket}")) is None


def test_a_model_that_cannot_be_checked_is_taken_to_need_torch(tmp_path):
    (copy_tiny(tmp_path / "model", "llama") / "model.safetensors").write_bytes(bytes(8))
    assert "header of model.safetensors is damaged" in why_needs_torch(
        Settings(model=str(tmp_path / "model"))
    )


@pytest.mark.parametrize(
    ("folder", "code", "words"),
    [("llama", 0, ["ok    device  cpu, in float32", "ok    path    lean"]), ("gpt2", 1, ["`cpu` target"])],
)
def test_the_doctor_needs_no_torch(models, tmp_path, folder, code, words):
    flags = ("--model", models / folder, "--port", 0)
    result = without_torch("from handler.cli import main; main()", "doctor", *flags, cwd=tmp_path)
    assert (result.returncode, [each for each in words if each not in result.stdout]) == (code, []), result


@pytest.mark.parametrize(("folder", "fails"), [("baked", False), ("fp8", True), (None, False)])
def test_the_lean_images_build_fails_for_a_model_that_needs_torch(models, folder, fails):
    env = os.environ | {"EMBERLINE_MODEL": str(models / folder) if folder else ""}
    result = without_torch("import runpy; runpy.run_module('infra.check_lean', run_name='__main__')", env=env)
    assert (result.returncode, "repacked" in result.stderr) == (fails, fails), result.stderr
