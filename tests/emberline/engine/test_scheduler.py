"""The scheduler and the block pool, under a runner that checks every slot that it reads."""

import itertools
import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emberline.engine.loop import Token
from emberline.engine.runner import OutOfMemory
from emberline.engine.sequence import Draw, Sampling, Sequence
from emberline.protocol.base import Priority
from emberline.protocol.errors import ApiError
from tests.emberline.engine.bench import BATCH, LIVE, Bench, at_most, next_token

prompts = st.builds(
    lambda stem, length, tail: [stem] * length + tail,
    st.integers(0, 1),
    st.integers(1, 16),
    st.lists(st.integers(0, 2), max_size=4),
)
pictures = st.sampled_from([None, None, b"cat", b"dog"])
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 12), st.sampled_from(Priority)),
    st.tuples(st.just("add"), prompts, st.integers(1, 12), st.sampled_from(Priority), pictures),
    st.tuples(st.just("add"), prompts, st.just(12), st.sampled_from(Priority), st.none(), st.just({2})),
    st.tuples(st.just("step"), st.integers(1, 4)),
    st.tuples(st.just("cancel"), st.integers(0, 99)),
    st.tuples(st.just("fail")),
    st.tuples(st.just("fail late"), st.sampled_from([RuntimeError, OutOfMemory])),
    st.tuples(st.just("squeeze"), st.integers(1, 40)),
)
shapes = st.tuples(
    st.integers(8, 24),
    st.integers(1, 40),
    st.integers(1, 6),
    st.floats(0.05, 0.9),
    st.none() | st.integers(0, 4),
    st.sampled_from([0, 0, 1, 4, 7]),  # window
    st.sampled_from([0, 0, 2, 3, 9]),  # states
    st.sampled_from([0, 0, 1, 3, 12]),  # free rows, for drafts
    st.booleans(),  # overlaps
)


@settings(max_examples=300)
@given(shapes, st.lists(actions, min_size=8, max_size=50))
def test_every_sequence_ends_with_its_own_tokens_and_every_block_returns(shape, schedule):
    bench, cancelled = Bench(*shape), set()
    for action in schedule:
        match action:
            case ("add", *request):
                bench.add(*request)
            case ("step", count):
                for _ in range(count):
                    bench.step()
            case ("cancel", which) if bench.heard:
                cancelled.add(victim := list(bench.heard)[which % len(bench.heard)])
                bench.engine.cancel(victim)
            case ("fail",):
                bench.runner.failures = 1
                bench.step()
                bench.runner.failures = 0
            case ("fail late", kind) if len(bench.engine.scheduler._running) > 1:
                bench.runner.late_failures = [kind("out of luck")]
                bench.step()
                bench.runner.late_failures = []
            case ("squeeze", room):
                bench.runner.fits = at_most(room)
    bench.drain()

    assert [pool.size - pool.free for pool in bench.pools] == [0, 0, 0]
    for sequence, heard in bench.heard.items():
        tokens = sequence.tokens[: sequence.prompt_length]
        for token in (each for each in heard if isinstance(each, Token)):
            assert token.draw.token == next_token(tokens)
            tokens.append(token.draw.token)
        if heard and isinstance(heard[-1], ApiError):
            never_fits = sequence.images and "ran out of memory" in heard[-1].message  # an image is not split
            assert never_fits or "out of luck" in heard[-1].message
        elif sequence not in cancelled:
            *before, last = heard
            assert not any(
                each.finish_reason or each.draw.token in sequence.sampling.end_tokens for each in before
            )
            if last.draw.token in sequence.sampling.end_tokens:
                assert last.finish_reason == "stop"
            else:
                assert (len(heard), last.finish_reason) == (sequence.sampling.max_tokens, "length")


@settings(max_examples=60)
@given(shapes, prompts, st.sampled_from(Priority))
def test_an_endless_run_of_live_calls_starves_nobody(shape, prompt, priority):
    bench = Bench(*shape)
    bench.add([2] * 9)
    watched = bench.add(prompt, 12, priority)
    for _ in range(1500):
        for _ in range(8 - len(bench.engine.scheduler)):
            bench.add([2] * 9)
        bench.engine.step()
        if watched.finish_reason:
            break
    assert watched.finish_reason == "length"


def share_under_load(share, call, line, callers):
    """The part of the computed tokens that goes to batch lines. A kind is its lengths in and out."""
    bench = Bench(blocks=2000, step_tokens=48, max_running=16, batch_share=share)
    stems = ([n % 256, n // 256] for n in itertools.count())
    for _ in range(3000):
        for priority, (asked, made), count in ((LIVE, call, callers), (BATCH, line, 20)):
            waiting = [each for each in bench.engine.scheduler._ordered() if each.priority is priority]
            for _ in range(count - len(waiting)):
                bench.add(next(stems) + [0] * asked, made, priority)
        bench.engine.step()
    tokens = Counter()
    for chunk in itertools.chain(*bench.runner.steps):
        tokens[chunk.sequence.priority] += chunk.width
    return tokens[BATCH] / tokens.total()


@pytest.mark.parametrize(
    ("share", "call", "line", "callers"),
    [
        (0.1, (5, 30), (5, 30), 40),
        (0.1, (40, 1), (20, 4), 4),
        (0.1, (5, 30), (40, 1), 40),
        (0.5, (20, 10), (5, 60), 40),
        (0, (5, 30), (5, 30), 40),
    ],
)
def test_batch_lines_get_their_share_beside_endless_live_calls(share, call, line, callers):
    assert share_under_load(share, call, line, callers) == pytest.approx(share, abs=0.015)


def test_a_live_call_takes_a_batch_lines_seat_at_once():
    bench = Bench(max_running=2)
    lines = [bench.add([n] * 5, 20, BATCH) for n in range(3)]
    bench.step()
    call = bench.add([9] * 5)
    bench.step()
    assert [len(bench.heard[each]) for each in [call, *lines]] == [1, 1, 1, 0]  # its first step is its own
    bench.step()
    assert [len(bench.heard[each]) for each in [call, *lines]] == [2, 2, 1, 0]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    bench = Bench(step_tokens=16)
    sequences = [bench.add([7] * 40 + [n], max_tokens=1) for n in range(5)]
    bench.drain()
    assert bench.tokens_computed == 40 + 5
    assert [sequence.cached_tokens for sequence in sequences] == [0, 40, 40, 40, 40]


def test_a_long_prompt_is_chunked_around_those_who_are_decoding():
    bench = Bench(step_tokens=8)
    talker = bench.add([1], max_tokens=30)
    reader = bench.add([2] * 70)
    for _ in range(10):
        bench.step()
    assert (len(bench.heard[talker]), len(bench.heard[reader])) == (10, 1)


def test_the_least_recently_used_prefix_makes_room():
    bench = Bench(blocks=7)
    for stem in (1, 2, 1, 3):
        bench.add([stem] * 9, max_tokens=1)
        bench.drain()
    bench.add([4] * 9, max_tokens=1)
    bench.drain()
    found = [len(bench.pool.find_prefix(Sequence([stem] * 9, Sampling(1)))) for stem in (1, 2, 3, 4)]
    assert found == [2, 0, 2, 2]


def test_a_failed_step_fails_only_its_own_requests():
    bench = Bench(max_running=1)
    first, second = bench.add([1] * 9), bench.add([1] * 9)
    bench.runner.failures = 1
    bench.drain()
    assert "out of luck" in bench.heard[first][0].message
    assert (second.finish_reason, second.cached_tokens) == ("length", 0)


def test_an_engine_whose_model_fails_on_anything_gives_up():
    bench = Bench()
    bench.add([1])
    bench.runner.failures = 2
    with pytest.raises(RuntimeError, match="out of luck"):
        bench.engine.run()


@settings(max_examples=100)
@given(shapes, st.lists(prompts, min_size=1, max_size=6), st.integers(0, 5))
def test_only_a_request_that_never_fits_fails_for_want_of_memory(shape, requests, which):
    bench = Bench(*shape)
    sequences = [bench.add(prompt) for prompt in requests]
    glutton = sequences[which % len(sequences)]
    bench.runner.fits = lambda chunks: (
        not any(each.sequence is glutton and each.catches_up for each in chunks)
    )
    bench.drain()
    assert [each for each in sequences if each.finish_reason != "length"] == [glutton]
    assert "ran out of memory" in bench.heard[glutton][0].message
    assert bench.pool.free == bench.pool.size


def test_a_step_shrinks_to_the_memory_there_is_and_grows_back():
    bench = Bench(blocks=200, step_tokens=64)
    bench.runner.fits = at_most(20)
    bench.add([1] * 64, max_tokens=400)
    for _ in range(6):
        bench.step()
    assert [chunk.width for [chunk] in bench.runner.steps] == [16] * 4
    bench.runner.fits = at_most(64)
    for stem in range(2, 70):
        bench.add([stem] * 70, max_tokens=1)
    bench.drain()
    assert max(sum(chunk.width for chunk in chunks) for chunks in bench.runner.steps) == 64


def test_running_out_of_memory_keeps_the_blocks_that_were_computed():
    bench = Bench()
    sequences = [bench.add([stem] * 17) for stem in (1, 2)]
    bench.step()
    bench.runner.fits = at_most(1)
    bench.drain()
    assert [len(sequence.output) for sequence in sequences] == [4, 4]
    assert bench.tokens_computed == 2 * (17 + 3 + 1)  # only each one's last, unfilled block is done twice


def test_a_failed_step_with_no_memory_left_for_the_probe_does_not_end_the_engine():
    bench = Bench()
    bench.add([1])
    bench.runner.failures, bench.runner.fits = 1, at_most(0)
    bench.drain()
    assert bench.pool.free == bench.pool.size


def test_logits_that_are_not_numbers_fail_their_request():
    bench = Bench()
    bench.runner.sample = lambda sequences: lambda: [Draw(0, math.nan), Draw(1, -1.0)]
    broken, sound = bench.add([1], max_tokens=1), bench.add([2], max_tokens=1)
    bench.drain()
    assert "not a number" in bench.heard[broken][0].message
    assert sound.output == [1]


def test_unused_prefixes_take_no_more_new_memory_than_is_spared_for_them():
    bench, touched = Bench(blocks=64, spare_blocks=4), set()
    for stem in range(20):
        sequence = bench.add([stem] * 9, max_tokens=2)
        bench.step()
        touched.update(sequence.blocks)
        bench.drain()
    assert len(touched) == 7
    assert len(bench.pool.find_prefix(Sequence([18] * 9, Sampling(1)))) == 2
