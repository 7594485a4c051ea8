"""The scheduler: decides which tokens each step computes, and which sequences to admit or preempt."""

import math
from collections.abc import Callable
from itertools import chain, islice

from emberline.engine.caches import CacheManager
from emberline.engine.drafts import MOST_DRAFTS
from emberline.engine.limits import Limits
from emberline.engine.sequence import Chunk, Sequence
from emberline.protocol.base import Priority
from emberline.protocol.deltas import FinishReason

_CALM_STEPS = 64  # steps to wait after running out of memory before the token budget may grow again
_FULL = 3  # a step of this many times `Limits.free_rows` takes no drafts
_LEAST_CHANCE = 0.15  # for a draft, however cheap its row


class _Budget:
    """A step's token budget. Once halved, it grows only when a sequence ends, so retries cannot loop."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._calm_steps = 0

    def spend(self) -> int:
        self._calm_steps += 1
        return self.tokens

    def halve(self, failed: int) -> None:
        self.tokens, self._calm_steps = max(1, min(failed, self.tokens) // 2), 0

    def recover(self) -> None:
        if self._calm_steps >= _CALM_STEPS:
            self.tokens, self._calm_steps = min(self._most, self.tokens * 2), 0

    def reset(self) -> None:
        self.tokens = self._most


class Scheduler:
    """Serves one queue in order: live calls first, then batch lines, each in order of arrival.

    A sequence may preempt only those behind it. So the first one can always run, and every sequence finishes
    eventually.
    """

    def __init__(
        self, limits: Limits, *, share_prefixes: bool, on_release: Callable[[Sequence], None]
    ) -> None:
        self.caches = CacheManager(limits, share_prefixes=share_prefixes)
        self.pool = self.caches.blocks
        self._limits = limits
        self._on_release = on_release
        self._queues: dict[Priority, dict[Sequence, None]] = {priority: {} for priority in Priority}
        self._running: set[Sequence] = set()
        self._owed = 0.0  # tokens by which batch lines are short of their share
        self._budget = _Budget(limits.step_tokens)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, sequence: Sequence) -> None:
        longest = sequence.prompt_length + sequence.sampling.max_tokens - 1  # the last token needs no KV
        if not sequence.tokens or self.pool.blocks_for(longest) > self.pool.size:
            raise ValueError(f"a sequence of {longest} tokens cannot run in this pool")
        self._queues[sequence.priority][sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        for queue in self._queues.values():
            queue.pop(sequence, None)
        if not self:
            self._budget.reset()

    def schedule(self) -> list[Chunk]:
        chunks, left = self._fill_step()
        self._add_drafts(chunks, left)
        self._count_share(chunks)
        return chunks

    def schedule_ahead(self, running: int) -> list[Chunk]:
        """The step after one of `running` chunks. It is empty if there is room for drafts."""
        if running < _FULL * self._limits.free_rows:
            return []
        chunks, _ = self._fill_step()
        self._count_share(chunks)
        return chunks

    def record(self, sequence: Sequence, token: int, *, is_computed: bool) -> FinishReason | None:
        """`is_computed`: the token was a draft, or has been launched ahead."""
        sequence.tokens.append(token)
        if finish_reason := sequence.finish_reason:
            self._budget.recover()
            self.remove(sequence)
        elif is_computed:
            self.caches.advance(sequence, len(sequence.tokens))
        return finish_reason

    def abandon(self, chunk: Chunk) -> None:
        """End a sequence whose chunk failed."""
        self.caches.retract(chunk)
        self.remove(chunk.sequence)

    def shrink(self, chunks: list[Chunk]) -> bool:
        """Undo a step that ran out of memory, and halve the token budget.

        Every sequence is preempted, which frees what the runner holds for it. Its full blocks stay cached.
        Returns False if the step cannot shrink: it was one token or image, with nothing else running.
        """
        tokens = sum(chunk.width for chunk in chunks)
        if min(tokens, self._budget.tokens) == len(self._running) == 1:
            self._budget.reset()  # the engine is about to fail the sequence that caused this
            return False
        for chunk in chunks:
            self.caches.retract(chunk)
        for sequence in reversed(self._ordered()):
            self._release(sequence)
        self._budget.halve(tokens)
        return True

    def _ordered(self) -> list[Sequence]:
        return [sequence for priority in Priority for sequence in self._queues[priority]]

    def _fill_step(self) -> tuple[list[Chunk], int]:
        """Returns the chunks, and what they leave of the budget."""
        self.caches.settle()
        self._promote()
        queue, live = self._ordered(), self._queues[Priority.LIVE]
        # While a live call waits for its first token, skip the batch queue, to keep the step short.
        is_urgent = len(live) < len(queue) and any(map(_is_urgent, live))
        chunks, budget = [], self._budget.spend()
        for place, sequence in enumerate(queue[: len(live) if is_urgent else None]):
            drawn = sequence.computed - sequence.prompt_length + 1  # counting a draw that is under way
            if drawn == sequence.sampling.max_tokens:
                continue
            if budget <= 0:
                break
            if not (chunk := self._reserve(sequence, budget) or self._make_room(queue, place, budget)):
                break
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        return chunks, budget

    def _reserve(self, sequence: Sequence, budget: int) -> Chunk | None:
        if sequence.computed == len(sequence.tokens):
            return self.caches.chunk_ahead(sequence)
        if sequence in self._running:
            return self.caches.next_chunk(sequence, budget)
        return None if self.caches.must_wait(sequence) else self._admit(sequence, budget)

    def _make_room(self, queue: list[Sequence], place: int, budget: int) -> Chunk | None:
        sequence = queue[place]
        if sequence not in self._running and self.caches.must_wait(sequence):
            return None
        for behind in reversed(queue[place + 1 :]):
            if behind in self._running:
                self._release(behind)
                if chunk := self._reserve(sequence, budget):
                    return chunk
        return None

    def _add_drafts(self, chunks: list[Chunk], budget: int) -> None:
        """A draft is worth its row if its chance of being kept is above the rows' share of a step's time."""
        free, rows = self._limits.free_rows, self._budget.tokens - budget
        most = min(self._budget.tokens, _FULL * free)
        for place, chunk in enumerate(chunks):
            if rows >= most:
                break
            sequence = chunk.sequence
            if not (sequence.output_length and chunk.catches_up):
                continue
            room = min(most - rows, MOST_DRAFTS, sequence.sampling.max_tokens - sequence.output_length - 1)
            least = [max(_LEAST_CHANCE, count / (count + free)) for count in range(rows, rows + room)]
            forced = sequence.guide.forced() if sequence.guide else []
            drafts = sequence.drafter.draft(sequence.prompt_length, least, forced)
            chunks[place] = self.caches.with_drafts(chunk, drafts)
            rows += len(chunks[place].drafts)

    def _admit(self, sequence: Sequence, budget: int) -> Chunk | None:
        if len(self._running) >= self._limits.max_running:
            return None
        self.caches.attach(sequence)
        if not (chunk := self.caches.next_chunk(sequence, budget)):
            self.caches.release(sequence)
            return None
        self._running.add(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = chunk.start
        return chunk

    def _release(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            self.caches.release(sequence)
            self._on_release(sequence)

    def _count_share(self, chunks: list[Chunk]) -> None:
        """Update the number of tokens that batch lines are owed.

        Promoted lines may take it below zero. Other lines only use budget that live calls left over, so they
        stop at zero and earn live calls no credit.
        """
        live, batch = self._queues[Priority.LIVE], self._queues[Priority.BATCH]
        if len({sequence.priority for sequence in chain(live, batch)}) < len(Priority):
            self._owed = 0  # with only one kind of request, neither delays the other
            return
        lines = [chunk for chunk in chunks if chunk.sequence.priority is Priority.BATCH]
        self._owed += self._limits.batch_share * sum(chunk.width for chunk in chunks)
        self._owed -= sum(chunk.width for chunk in lines if chunk.sequence in live)
        self._owed -= min(max(0, self._owed), sum(chunk.width for chunk in lines if chunk.sequence in batch))

    def _promote(self) -> None:
        """Once batch lines are owed a full step, move the oldest ahead of live calls not yet admitted."""
        if self._owed <= self._limits.step_tokens:
            return
        live, batch = self._queues[Priority.LIVE], self._queues[Priority.BATCH]
        promoted = [sequence for sequence in live if sequence.priority is Priority.BATCH]
        due = self._owed - self._limits.step_tokens - sum(map(_gap, promoted))
        slots = math.ceil(2 * self._limits.batch_share * self._limits.max_running) - len(promoted)
        not_begun = [each for each in live if each.priority is Priority.LIVE and each.cached_tokens is None]
        for line in list(islice(batch, slots)):
            if due <= 0:
                break
            due -= _gap(line)
            live[line] = batch.pop(line)
        for call in not_begun:
            live[call] = live.pop(call)


def _is_urgent(sequence: Sequence) -> bool:
    return (
        sequence.priority is Priority.LIVE
        and sequence.computed < len(sequence.tokens) == sequence.prompt_length
    )


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed
