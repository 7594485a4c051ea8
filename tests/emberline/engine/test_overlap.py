"""What the host does while a device runs a step. `test_scheduler.py` checks the blocks and the tokens."""

from emberline.engine.sequence import Sampling, Sequence
from tests.emberline.engine.bench import BATCH, BLOCK, Bench


def events_of(bench, *, max_tokens):
    events, prepare, sample = [], bench.runner.prepare, bench.runner.sample

    def noting(name, call):
        return lambda *arguments: events.append(name) or call(*arguments)

    bench.runner.prepare = noting("prepare", lambda chunks: noting("launch", prepare(chunks)))
    bench.runner.sample = noting("sample", lambda sequences: noting("wait", sample(sequences)))
    bench.engine.deliver = lambda: events.append("deliver")
    bench.engine.submit([bench.add([1], max_tokens)], lambda token: events.append("token"))
    bench.drain()
    return " ".join(events)


def test_the_device_waits_for_nothing_but_a_launch():
    step = "sample deliver prepare wait launch token"
    last = "sample deliver wait token deliver"
    assert events_of(Bench(overlaps=True), max_tokens=3) == f"deliver prepare launch {step} {step} {last}"


def test_a_step_that_may_take_drafts_is_not_scheduled_ahead():
    step = "prepare launch sample deliver wait token"
    assert events_of(Bench(overlaps=True, free_rows=12), max_tokens=2) == f"deliver {step} {step} deliver"


def test_a_token_does_not_wait_for_the_launch_of_another_prompt():
    bench, launched = Bench(overlaps=True, free_rows=12), []
    bench.add([1], max_tokens=9)
    bench.step()
    bench.add([2] * 5, max_tokens=9)
    bench.engine.deliver = lambda: launched.append(len(bench.runner.steps))
    bench.step()
    assert launched == [1, 2]


def test_a_cpu_delivers_a_token_before_it_computes_the_next():
    step = "prepare launch sample wait token deliver"
    assert events_of(Bench(), max_tokens=2) == f"{step} {step}"


def test_no_row_is_computed_past_the_limit_of_tokens_and_the_reply_is_cached():
    bench = Bench(overlaps=True)
    sequence = bench.add([1] * 5, max_tokens=20)
    bench.drain()
    assert bench.tokens_computed == 5 + 19
    assert len(bench.pool.find_prefix(Sequence(sequence.tokens, Sampling(1)))) == 24 // BLOCK


def test_batch_lines_wait_only_for_the_step_of_a_live_prompt():
    bench = Bench(overlaps=True)
    bench.add([1], max_tokens=9, priority=BATCH)
    bench.step()
    bench.add([2], max_tokens=9)
    bench.drain()
    assert [len(chunks) for chunks in bench.runner.steps[:5]] == [1, 1, 1, 2, 2]
