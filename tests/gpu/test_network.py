"""Graphs, the check at start-up, and running out of memory."""

import gc
import random
import warnings

import pytest
import torch

from benchmarks.gpu_models import SMALL, save_random
from emberline.model.loading import load_model
from emberline.model.torch import gpu
from emberline.model.torch.gpu import graphs
from emberline.settings import Settings
from tests.emberline.model.test_sampling import demanding_sequences
from tests.gpu.steps import scattered_tables, step_of
from tests.support.models import Driver, save_tiny

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def load(device, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=1)
    usual = {"model": folder, "device": str(device), "dtype": "float32", "kv_cache_mb": 1, "max_running": 4}
    return lambda **settings: load_model(Settings(**usual | settings))


@pytest.fixture(scope="module")
def tuned(load):
    return load()


@pytest.fixture(scope="module")
def plain(load):
    return load(tuned=False)


def reply(model):
    driver = Driver(model.runner, model.limits)
    return driver.finish(driver.add(list(range(5, 25)), 3))[0]


@torch.inference_mode()
def test_a_graph_follows_each_step_and_its_padding_touches_only_the_scratch_block(tuned, plain, monkeypatch):
    network, lengths = tuned.runner.network, [15, 2, 31, 7]
    tables = scattered_tables([40] * 4, random.Random(0))
    keys = network.eager._pools.full.layers[0][0].zero_()[: tuned.limits.tokens]
    for each in (network, plain.runner.network):
        each(step_of([(0, length) for length in lengths], tables))
    monkeypatch.setattr(network, "eager", None)
    for members in ([0, 1, 2, 3], [3, 2, 0], [1], [2, 0], [1, 2, 3]):
        step = step_of([(lengths[at], lengths[at] + 1) for at in members], [tables[at] for at in members])
        before = keys.clone()
        torch.testing.assert_close(network(step), plain.runner.network(step), rtol=0, atol=1e-4)
        assert (keys != before).flatten(1).any(1).nonzero().flatten().tolist() == sorted(
            step.slots(16).tolist()
        )
        for at in members:
            lengths[at] += 1


def test_drafts_are_checked_inside_a_graph(tuned, plain, monkeypatch):
    expected = Driver(plain.runner, plain.limits)
    tokens, _ = expected.finish(expected.add(list(range(5, 19)), 6))
    driver = Driver(tuned.runner, tuned.limits)
    sequence = driver.add(list(range(5, 19)), 6)
    sequence.prediction = tokens[:4]
    driver.engine.step()
    monkeypatch.setattr(tuned.runner.network, "eager", None)
    driver.engine.step()
    assert sequence.output == tokens[:5]  # its drafts crossed into a new block


@pytest.mark.slow
def test_float16_passes_the_check(load):
    assert type(load(dtype="float16").runner.network).__name__ == "GraphedNetwork"


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda mixed: mixed.roll(1, 1), id="wrong"),
        pytest.param(lambda mixed: mixed * torch.nan, id="nan", marks=pytest.mark.slow),
        pytest.param(lambda mixed: 1 / 0, id="raises"),
    ],
)
def test_kernels_that_disagree_or_raise_give_way_to_plain_torch(load, plain, monkeypatch, caplog, fault):
    from emberline.model.torch.gpu.kv_pool import TritonPool

    read = TritonPool._read
    monkeypatch.setattr(TritonPool, "_read", lambda *arguments: fault(read(*arguments)))
    model = load()
    assert type(model.runner.network._pools.full).__name__ == "PlainPool"
    assert "failed their check" in caplog.text
    assert reply(model) == reply(plain)


@pytest.mark.slow
def test_a_graph_that_ignores_its_step_is_not_used(load, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "recorder", lambda device: lambda work: work().clone)
    assert type(load().runner.network).__name__ == "FusedDecoder"
    assert "away from plain torch" in caplog.text


def test_a_model_that_waits_for_the_device_runs_eagerly(load, plain, monkeypatch, caplog):
    from emberline.model.torch.gpu import decoder

    gate = decoder._gate
    monkeypatch.setattr(decoder, "_gate", lambda both: gate(both) + 0 * both[0, 0].item())
    model = load()
    assert type(model.runner.network).__name__ == "FusedDecoder"
    assert "without CUDA graphs" in caplog.text
    assert reply(model) == reply(plain)


def test_a_step_that_runs_out_of_memory_is_split_and_loses_no_score(
    tuned, plain, device, monkeypatch, caplog
):
    network = tuned.runner.network

    def greedy_for_memory(step):
        logits = network(step)
        torch.empty(2**50 * (len(step.tokens) > 12), dtype=torch.uint8, device=device)
        return logits

    monkeypatch.setattr(tuned.runner, "network", greedy_for_memory)
    results = []
    for model in (tuned, plain):
        driver = Driver(model.runner, model.limits)
        scored, other = (driver.add([*range(5, 23), last], 2) for last in (8, 9))
        scored.prompt_scores = []
        logprobs = [*driver.finish(scored)[1], *driver.finish(other)[1]]
        results.append(logprobs + [draw.logprob for draw in scored.prompt_scores])
    assert results[0] == pytest.approx(results[1], abs=1e-4)
    assert "ran out of memory" in caplog.text


@pytest.mark.parametrize("missing", ["triton package", "C compiler"])
def test_what_is_missing_is_named(device, monkeypatch, caplog, missing):
    monkeypatch.setenv("CC", "no-such-compiler")
    if missing == "triton package":
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert not gpu.serves(Settings(), torch.device("cuda"))
    assert missing in caplog.text


def test_a_step_with_every_sampling_rule_waits_for_the_gpu_once(gpu_dtype, load):
    model = load(dtype="auto", max_running=256)
    driver = Driver(model.runner, model.limits)
    driver.engine.submit(demanding_sequences(), lambda token: None)
    for _ in ("prompts", "decoding"):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as waits:
                driver.engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sum("synchronizing" in str(each.message) for each in waits) == 1


@pytest.mark.parametrize("extra", [{}, {"unknown_to_the_lean_decoder": 1}], ids=["lean", "hooked"])
def test_a_model_of_real_size_fills_the_card_and_serves_a_crowd(gpu_dtype, device, tmp_path, caplog, extra):
    gc.collect()  # the pool of the last such model
    save_random(tmp_path, SMALL | extra, device)
    model = load_model(Settings(model=str(tmp_path)))
    assert type(model.runner.network).__name__ == "GraphedNetwork"
    driver = Driver(model.runner, model.limits)
    crowd = [driver.add([seed] * 100, 20, temperature=1, top_p=0.9, seed=seed) for seed in range(256)]
    driver.finish(crowd[0])
    assert {sequence.finish_reason for sequence in crowd} == {"length"}
    assert "out of memory" not in caplog.text
