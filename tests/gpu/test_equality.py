"""The GPU path against stock transformers on the CPU, in float32: the same tests that the CPU path passes."""

import pytest

from emberline.model.loading import load_model
from emberline.settings import Settings
from tests.emberline.model import test_equality as shared
from tests.support.models import save_tiny

pytestmark = pytest.mark.gpu

QUICK = ("qwen3", "gemma2")  # the fused decoder with every kernel; the hook with windows and a softcap
MAY_RUN_EAGERLY = ("mixtral", "qwen3_moe")  # on some cards the host routes tokens to experts


@pytest.fixture(
    scope="module",
    params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in shared.PACKED],
)
def case(request, device, tmp_path_factory):
    name = request.param
    source = save_tiny(tmp_path_factory.mktemp("model"), name.split("/")[0], **shared.PACKED[name])
    seats = 17 if device.type == "cuda" else 3  # the interpreter takes seconds for each graph
    settings = Settings(model=source, device=str(device), dtype="float32", kv_cache_mb=8, max_running=seats)
    path = "FusedDecoder" if name in shared.LEAN else "HookedNetwork"
    return shared.new_case(name, source, load_model(settings), path)


@pytest.fixture
def affordable_case(case, device, request):
    if device.type == "cpu" and request.node.callspec.params["case"] not in QUICK:
        pytest.skip("too long in the interpreter to repeat for every model")
    return case


def test_each_model_gets_the_kernels_and_graphs(case, request):
    network = case.model.runner.network
    if request.node.callspec.params["case"] not in MAY_RUN_EAGERLY:
        assert type(network).__name__ == "GraphedNetwork"
    eager = getattr(network, "eager", network)
    assert (type(eager).__name__, type(eager._pool).__name__) == (case.path, "TritonPool")


test_after_a_prefix_hit = shared.test_after_a_prefix_hit


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [shared.test_alone, shared.test_after_preemption, shared.test_among_sixteen_others_with_chunked_prompts],
    ids=["alone", "after preemption", "among sixteen others"],
)
def test_each_way_of_being_scheduled(affordable_case, check):
    check(affordable_case)


@pytest.mark.slow
def test_a_scored_prompt_with_choices_that_share_it(affordable_case, monkeypatch):
    shared.test_a_scored_prompt_with_choices_that_share_it(affordable_case, monkeypatch)
