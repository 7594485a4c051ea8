"""An engine under a runner that checks every slot that it reads."""

import zlib
from collections import Counter

import pytest

from emberline.engine.limits import Limits
from emberline.engine.loop import Engine
from emberline.engine.runner import OutOfMemory
from emberline.engine.sequence import Draw, Images, Sampling, Sequence
from emberline.protocol.base import Priority

LIVE, BATCH = Priority
BLOCK, IMAGE_TOKENS = 4, 6


def next_token(tokens):
    """Mostly the token of three places back, so that drafts both hit and miss."""
    chance = zlib.crc32(bytes(tokens))
    return tokens[-3] if len(tokens) > 2 and chance % 5 else chance % 3


class CheckingRunner:
    """A slot holds the tokens that led up to it, so a wrong, stale or unwritten block shows at once."""

    shares_prefixes = True

    def __init__(self, limits):
        self.limits = limits
        self.slots, self.steps, self.misreads, self.failures = {}, [], [], 0
        self.fits = lambda chunks: True
        self.late_failures = []  # raised in place of the draws

    def run(self, chunks):
        self.prepare(chunks)({})
        return self.sample([chunk.sequence for chunk in chunks if chunk.catches_up])()

    def prepare(self, chunks):
        return lambda draws: self._compute([with_draw(chunk, draws) for chunk in chunks])

    def _compute(self, chunks):
        if self.failures:
            self.failures -= 1
            raise RuntimeError("out of luck")
        if not self.fits(chunks):
            raise OutOfMemory
        self.steps.append(chunks)
        earlier = dict(self.slots)  # a GPU computes the chunks' states side by side
        for chunk in chunks:
            for at in range(chunk.start, chunk.end):
                self.slots |= dict.fromkeys(self._places(chunk.sequence, at), seen(chunk, at + 1))
            self.slots["state", chunk.sequence.state] = seen(chunk, chunk.end)
        self.misreads += [chunk for chunk in chunks if not self._reads_its_own(chunk, chunks, earlier)]

    def sample(self, sequences):
        for each in sequences:
            last = self._places(each, len(each.tokens) - 1)[0]
            assert self.slots[last][0] == each.tokens
        draws = [Draw(next_token(each.tokens), 0.0) for each in sequences]

        def wait():
            if self.late_failures:
                raise self.late_failures.pop()
            return draws

        return wait

    def forget(self, sequence):
        pass

    def _places(self, sequence, at):
        tables = {"full": sequence.blocks} | (
            {"window": sequence.window_blocks} if self.limits.window else {}
        )
        return [(pool, table[at // BLOCK], at % BLOCK) for pool, table in tables.items()]

    def _reads_its_own(self, chunk, chunks, earlier):
        sequence = chunk.sequence
        for at in range(chunk.end):
            places = self._places(sequence, at)[: 2 if at > chunk.start - self.limits.window else 1]
            if any(self.slots.get(place) != seen(chunk, at + 1) for place in places):
                return False
        if sequence.images and any(span.start < chunk.end < span.stop for span in sequence.images.spans):
            return False
        if not self.limits.states:
            return True
        source = sequence.state if sequence.saved_state is None else sequence.saved_state
        written_by_others = {each.sequence.state for each in chunks if each is not chunk}
        is_right = not chunk.start or earlier.get(("state", source)) == seen(chunk, chunk.start)
        return is_right and not {source, sequence.state} & written_by_others


def with_draw(chunk, draws):
    """A chunk that was scheduled ahead gets its token as if it were a draft."""
    is_ahead = chunk.start == len(chunk.sequence.tokens)
    return chunk._replace(drafts=(draws[chunk.sequence].token,)) if is_ahead else chunk


def seen(chunk, end):
    images = chunk.sequence.images
    digest = images.digest if images and end > images.spans[0].start else None
    return [*chunk.sequence.tokens, *chunk.drafts][:end], digest


def at_most(tokens):
    return lambda chunks: sum(chunk.width for chunk in chunks) <= tokens


class Bench:
    def __init__(
        self,
        blocks=64,
        step_tokens=64,
        max_running=8,
        batch_share=0.1,
        spare_blocks=None,
        window=0,
        states=0,
        free_rows=0,
        overlaps=False,
        window_blocks=None,
    ):
        least = -(-(window + max(step_tokens, IMAGE_TOKENS)) // BLOCK) + 1
        sides = window, window and (window_blocks or least), states, free_rows, overlaps
        self.limits = Limits(blocks, step_tokens, max_running, BLOCK, batch_share, spare_blocks, *sides)
        self.runner = CheckingRunner(self.limits)
        self.engine = Engine(self.runner, self.limits)
        self.pool = self.engine.scheduler.pool
        caches = self.engine.scheduler.caches
        self.pools = caches.blocks, caches.window_blocks, caches.states
        self.heard = {}

    def add(self, prompt, max_tokens=4, priority=LIVE, picture=None, end_tokens=frozenset()):
        sequence = Sequence(prompt, Sampling(max_tokens, end_tokens=end_tokens), priority=priority)
        if picture:
            span = range(len(prompt))[5 if len(prompt) > 5 else 0 :][:IMAGE_TOKENS]
            sequence.images = Images(dict, picture, (span,), is_bidirectional=True)
        self.heard[sequence] = []
        self.engine.submit([sequence], self.heard[sequence].append)
        return sequence

    def step(self):
        self.engine.step()
        held = Counter(block for sequence in self.heard for block in sequence.blocks)
        assert self.pool.free == self.pool.size - len(held)
        assert sum(bool(sequence.blocks) for sequence in self.heard) <= self.limits.max_running
        assert not self.runner.misreads
        for chunks in self.runner.steps[-1:]:
            for_image = (IMAGE_TOKENS - 1) * bool(chunks[-1].sequence.images)  # which is never split
            assert sum(chunk.width for chunk in chunks) <= self.limits.step_tokens + for_image

    def drain(self):
        for _ in range(5000):
            self.step()
            if not self.engine.scheduler:
                return
        pytest.fail("some sequence never ended")

    @property
    def tokens_computed(self):
        return sum(chunk.end - chunk.start for chunks in self.runner.steps for chunk in chunks)
