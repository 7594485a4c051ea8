"""What is drafted, and when. `test_scheduler.py` checks the blocks, `model/test_drafts.py` the replies."""

import random

import pytest

from emberline.engine.drafts import MOST_DRAFTS
from emberline.engine.sequence import Sampling, Sequence
from tests.emberline.engine import bench as benches
from tests.emberline.engine.bench import BLOCK, Bench

PASSAGE = list(range(10, 110))


@pytest.fixture
def saying(monkeypatch):
    """Runs a model whose reply is `reply`, and returns its bench and sequences."""

    def run(prompt, reply, prediction=(), count=1, **shape):
        monkeypatch.setattr(benches, "next_token", lambda tokens: reply[len(tokens) - len(prompt)])
        bench = Bench(**{"blocks": 4000, "step_tokens": 256, "max_running": 64, "free_rows": 12} | shape)
        sequences = [bench.add(prompt, len(reply)) for _ in range(count)]
        for each in sequences:
            each.prediction = list(prediction)
        bench.drain()
        assert all(each.output == reply for each in sequences)
        return bench, sequences

    return run


def drafted(bench):
    return sum(len(chunk.drafts) for chunks in bench.runner.steps for chunk in chunks)


def test_a_copy_with_edits_takes_few_steps(saying):
    bench, _ = saying([1, *PASSAGE, 2], [*PASSAGE[:30], 7, *PASSAGE[31:60], *PASSAGE[64:]])
    assert len(bench.runner.steps) < 25
    assert max(len(chunk.drafts) for [chunk] in bench.runner.steps) <= MOST_DRAFTS


def test_a_prediction_is_drafted_from_its_first_tokens_on(saying):
    bench, _ = saying([1, 2], PASSAGE, prediction=PASSAGE)
    assert list(bench.runner.steps[1][0].drafts[:3]) == PASSAGE[1:4]
    assert len(bench.runner.steps) < 15


def test_after_an_edit_a_copy_goes_on_where_it_was(saying):
    """The token after the edit also comes later in the prompt, with something else behind it."""
    bench, _ = saying([*PASSAGE, 41, 3, 2], [*PASSAGE[:30], 7, *PASSAGE[31:]])
    assert not any(3 in chunk.drafts for [chunk] in bench.runner.steps[:-2])


def test_drafts_that_miss_stop_and_start_again_when_they_would_hit(saying):
    noise = random.Random(0).choices(range(110, 140), k=300)
    missing, _ = saying([1, *PASSAGE, 2], noise)
    assert drafted(missing) < 30
    recovering, _ = saying([1, *PASSAGE, 2], noise + PASSAGE)
    assert len(recovering.runner.steps) < len(noise) + 25


@pytest.mark.parametrize("shape", [{"count": 40}, {"free_rows": 0}, {"states": 3}], ids=str)
def test_a_full_step_and_a_recurrent_model_take_no_drafts(saying, shape):
    bench, _ = saying([1, *PASSAGE[:20], 2], PASSAGE[:20], **{"step_tokens": 2000} | shape)
    assert drafted(bench) == 0


def test_blocks_that_drafts_filled_are_cached(saying):
    bench, [sequence] = saying([1, *PASSAGE, 2], PASSAGE)
    assert drafted(bench)
    found = bench.pool.find_prefix(Sequence(sequence.tokens, Sampling(1)))
    assert len(found) == (len(sequence.tokens) - 1) // BLOCK
