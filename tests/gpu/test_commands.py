"""`make test-gpu` and `make bench-gpu` where there is no GPU: they skip, or run in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytest.importorskip("triton")


def python(*arguments, home, interpret):
    """With no GPU, no hub and nothing in its cache."""
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(home),
        "TRITON_INTERPRET": str(int(interpret)),
    }
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result.stdout


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_gpu_tests_pass_in_the_interpreter(tmp_path, marks):
    options = ["-q", "--tb=short", f"--basetemp={tmp_path / 'tests'}", "-m", f"gpu and {marks}"]
    assert " passed" in python("pytest", "tests/gpu", *options, home=tmp_path, interpret=True)


def tiny_figures(folder, *parts):
    options = ["--tiny", "--json", folder / "figures.json", "--only", *parts]
    python("benchmarks.gpu", *options, home=folder, interpret=True)
    return json.loads((folder / "figures.json").read_text())


def test_the_benchmark_runs_at_a_tiny_size(tmp_path):
    figures = tiny_figures(tmp_path, "stream", "crowd")
    assert figures["crowd"]["tokens"] == figures["theirs"]["tokens"] > 0
    assert figures["crowd"]["network"] == figures["stream"]["network"] == "FusedDecoder"
    assert figures["stream"]["first_token_seconds"] > figures["disk"]["seconds"] > 0


@pytest.mark.slow
def test_the_served_cases_of_the_benchmark_run_at_a_tiny_size(tmp_path):
    speeds = tiny_figures(tmp_path, "served")["served"]
    assert [speed > 0 for speed in speeds.values()] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_the_quantised_cases_of_the_benchmark_run_at_a_tiny_size(tmp_path, kind):
    figures = tiny_figures(tmp_path, kind)
    assert figures[kind]["network"] == "FusedDecoder"
    assert figures[kind]["first_token_seconds"] > figures[f"{kind}_disk"]["seconds"] > 0
    assert figures[kind]["prompt_tokens_a_second"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("command", [["benchmarks.gpu"], ["pytest", "tests/gpu", "-m", "gpu", "-rs"]])
def test_without_a_gpu_each_says_so(tmp_path, command):
    output = python(*command, home=tmp_path, interpret=False)
    assert "there is no GPU" in output
    assert " passed" not in output
