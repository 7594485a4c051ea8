"""`deploy` chooses between the `lean` and `cpu` images. `test_needs.py` has the rules."""

import pytest

from tests.infra.test_deploy import GIVEN, GPU
from tests.support.models import copy_tiny
from tests.support.published import WIDE


@pytest.fixture
def llama(tmp_path):
    return copy_tiny(tmp_path / "llama", "llama", WIDE)


@pytest.mark.parametrize("flags", [(), ("--quantize", "int4"), (*GPU, "--cpu-fallback")])
def test_a_model_that_needs_no_torch_gets_the_lean_image(cloud, llama, monkeypatch, flags):
    monkeypatch.setenv("EMBERLINE_DTYPE", "bfloat16")  # the function does not get this one
    out = cloud.deploy("--model", llama, "--dry-run", *flags)
    assert "Image: lean" in out
    assert "Build the lean image" in out


def test_the_plan_says_why_it_is_the_cpu_image(cloud, llama):
    out = cloud.deploy("--model", llama, "--dry-run", "--no-tuned")
    assert "Image: cpu, with torch and transformers, because --no-tuned is set" in out
    assert "Build the cpu image" in out


@pytest.mark.parametrize("flags", [GIVEN, GPU])
def test_nothing_is_chosen_for_a_given_image_or_a_front_that_only_relays(cloud, llama, flags):
    assert "Image:" not in cloud.deploy("--model", llama, "--dry-run", *flags)
