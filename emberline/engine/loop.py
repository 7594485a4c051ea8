"""The engine loop: one thread that schedules a step, runs the model and delivers the sampled tokens."""

import logging
import math
import queue
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from emberline.engine.limits import Limits
from emberline.engine.runner import OutOfMemory, Runner, Verifier
from emberline.engine.scheduler import Scheduler
from emberline.engine.sequence import Chunk, Draw, Sampling, Sequence
from emberline.protocol.deltas import FinishReason
from emberline.protocol.errors import ApiError

log = logging.getLogger(__name__)


class Token(NamedTuple):
    sequence: Sequence
    draw: Draw
    finish_reason: FinishReason | None


Listener = Callable[[Token | ApiError], None]


class Engine:
    """Any thread may call `submit`, `cancel` and `stop`. Listeners are called on the engine's thread."""

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._verifier = runner if isinstance(runner, Verifier) and not limits.states else None
        if not self._verifier:  # a recurrent state cannot go back to before a wrong draft
            limits = replace(limits, free_rows=0)
        self.after_step: Callable[[], None] = lambda: None  # follows a step's calls to the listeners
        self.scheduler = Scheduler(limits, share_prefixes=runner.shares_prefixes, on_release=runner.forget)
        self._runner = runner
        self._listeners: dict[Sequence, Listener] = {}
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopped = False

    def submit(self, sequences: list[Sequence], listener: Listener) -> None:
        self._commands.put(partial(self._add, sequences, listener))

    def cancel(self, sequence: Sequence) -> None:
        self._commands.put(partial(self._drop, sequence))

    def stop(self) -> None:
        self._commands.put(partial(setattr, self, "_stopped", True))

    def run(self) -> None:
        """Work until stopped. Raises if the model can no longer run at all."""
        while not self._stopped:
            if not self.scheduler:
                self._commands.get()()  # blocks, so an idle engine uses no CPU
            self.step()

    def step(self) -> None:
        while not self._commands.empty():
            self._commands.get()()
        if chunks := self.scheduler.schedule():
            self._run(chunks)
            self.after_step()

    def probe(self) -> None:
        """Run one dummy token, to tell a broken model from a bad request. Raises if the model fails."""
        sequence = Sequence([0], Sampling(max_tokens=1))
        try:
            if chunk := self.scheduler.caches.next_chunk(sequence, 1):
                self._runner.run([chunk])
        finally:
            self._runner.forget(sequence)
            self.scheduler.caches.release(sequence)

    def _add(self, sequences: list[Sequence], listener: Listener) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)
            self._listeners[sequence] = listener

    def _drop(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._listeners.pop(sequence, None)

    def _run(self, chunks: list[Chunk]) -> None:
        drawing = [chunk for chunk in chunks if chunk.catches_up]
        try:
            draws = self._runner.run(chunks)
        except OutOfMemory as error:
            log.warning(
                "A step of %d tokens ran out of memory: %s", sum(each.width for each in chunks), error
            )
            if not self.scheduler.shrink(chunks):
                self._fail(chunks[0], "The model ran out of memory on this request alone. Shorten it.")
            return
        except Exception as error:
            self._fail_step(chunks, error)
            return
        # A token is drawn as it would be with no drafts. If it is the draft, the next logits are ready.
        while drawing := [
            chunk for chunk, draw in zip(drawing, draws, strict=True) if self._record(chunk, draw)
        ]:
            assert self._verifier
            try:
                draws = self._verifier.sample_again([chunk.sequence for chunk in drawing])
            except Exception as error:
                self._fail_step(drawing, error)
                return

    def _record(self, chunk: Chunk, draw: Draw) -> bool:
        """Returns whether the sequence goes on within this step."""
        sequence = chunk.sequence
        try:
            if math.isnan(draw.logprob):
                raise ApiError("The model's output is not a number. Try a wider dtype, such as float32.")
            if sequence.guide:
                sequence.guide.accept(draw.token)
        except ApiError as error:
            self._fail(chunk, error.message)
            return False
        left = chunk.end - len(sequence.tokens)
        was_drafted = left > 0 and chunk.drafts[-left] == draw.token
        finish_reason = self.scheduler.record(sequence, draw.token, was_drafted=was_drafted)
        listener = self._listeners.pop(sequence) if finish_reason else self._listeners[sequence]
        listener(Token(sequence, draw, finish_reason))
        return was_drafted and not finish_reason

    def _fail_step(self, chunks: list[Chunk], error: Exception) -> None:
        log.error("A step failed", exc_info=error)
        for chunk in chunks:
            self._fail(chunk, f"The model failed while computing this request: {error}")
        with suppress(OutOfMemory):  # running out of memory does not mean that the model is broken
            self.probe()

    def _fail(self, chunk: Chunk, reason: str) -> None:
        self.scheduler.abandon(chunk)
        self._listeners.pop(chunk.sequence)(ApiError(reason, code="generation_failed"))
