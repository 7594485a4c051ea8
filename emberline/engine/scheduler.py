"""Decides whose tokens each step computes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

from emberline.engine.blocks import BlockPool
from emberline.engine.sequence import Chunk, Sequence
from emberline.protocol.base import Priority

_CALM_STEPS = 64  # that pass before a step which ran out of memory may grow again


@dataclass(frozen=True)
class Limits:
    blocks: int
    step_tokens: int
    max_running: int
    block_tokens: int = 16
    batch_share: float = 0.1  # of the tokens computed, however many live calls there are
    spare_blocks: int | None = None  # unused prefixes worth touching new memory for; None: all

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_tokens


class _Budget:
    """The tokens that a step may hold. It grows back only as sequences end, so that retries end too."""

    def __init__(self, most: int) -> None:
        self.tokens = self._most = most
        self._calm_steps = 0

    def spend(self) -> int:
        self._calm_steps += 1
        return self.tokens

    def halve(self, failed: int) -> None:
        self.tokens, self._calm_steps = max(1, failed // 2), 0

    def recover(self) -> None:
        if self._calm_steps >= _CALM_STEPS:
            self.tokens, self._calm_steps = min(self._most, self.tokens * 2), 0

    def reset(self) -> None:
        self.tokens = self._most


class Scheduler:
    """Serves one line in order: live calls, then batch lines, each by arrival.

    A sequence may take room only from those behind it. The first can therefore always run, and all
    end in their turn.
    """

    def __init__(
        self, limits: Limits, *, share_prefixes: bool, on_release: Callable[[Sequence], None]
    ) -> None:
        self.pool = BlockPool(limits.blocks, limits.block_tokens, limits.spare_blocks)
        self._limits = limits
        self._share_prefixes = share_prefixes
        self._on_release = on_release
        self._queues: dict[Priority, dict[Sequence, None]] = {priority: {} for priority in Priority}
        self._running: set[Sequence] = set()
        self._owed = 0.0  # tokens by which batch lines are short of their share
        self._budget = _Budget(limits.step_tokens)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, sequence: Sequence) -> None:
        longest = sequence.prompt_length + sequence.sampling.max_tokens - 1  # the last is never computed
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
        self._promote()
        queue, live = self._ordered(), self._queues[Priority.LIVE]
        # Batch lines sit out a step that a live call's first token waits for, which keeps that step short.
        is_urgent = any(each.priority is Priority.LIVE and not each.output_length for each in live)
        chunks, budget = [], self._budget.spend()
        for place, sequence in enumerate(queue[: len(live)] if is_urgent else queue):
            if not budget or not self._make_room(sequence, queue, place):
                break
            start = sequence.computed
            end = sequence.computed = min(len(sequence.tokens), start + budget)
            if self._shares(sequence):
                # Published before it is computed, so that prompts which arrive together share it too.
                self.pool.publish(sequence, start, end)
            chunks.append(Chunk(sequence, start, end))
            budget -= end - start
        self._count_share(chunks)
        return chunks

    def record(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if sequence.finish_reason:
            self._budget.recover()
            self.remove(sequence)

    def abandon(self, chunk: Chunk) -> None:
        """End a sequence whose chunk failed."""
        self._retract(chunk)
        self.remove(chunk.sequence)

    def shrink(self, chunks: list[Chunk]) -> bool:
        """Take back a step that ran out of memory. False if it was one token, with nothing else running.

        All are preempted, which frees what a runner holds for them. Their full blocks stay findable.
        """
        tokens = sum(chunk.width for chunk in chunks)
        if tokens == len(self._running) == 1:
            self._budget.reset()  # the cause is about to go
            return False
        for chunk in chunks:
            self._retract(chunk)
        for sequence in reversed(self._ordered()):
            self._release(sequence)
        self._budget.halve(tokens)
        return True

    def _retract(self, chunk: Chunk) -> None:
        """What it was to write must never be found."""
        self.pool.unpublish(chunk.sequence.blocks[chunk.start // self.pool.block_tokens :])

    def _ordered(self) -> list[Sequence]:
        return [sequence for priority in Priority for sequence in self._queues[priority]]

    def _make_room(self, sequence: Sequence, queue: list[Sequence], place: int) -> bool:
        victims = (queue[at] for at in range(len(queue) - 1, place, -1) if queue[at] in self._running)
        while not self._reserve(sequence):
            victim = next(victims, None)
            if victim is None:
                return False
            self._release(victim)
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        """Give it a seat and blocks for every token that it knows, or nothing."""
        admitting = sequence not in self._running
        if admitting and len(self._running) >= self._limits.max_running:
            return False
        shared = self.pool.find_prefix(sequence) if admitting and self._shares(sequence) else []
        fresh = self.pool.blocks_for(len(sequence.tokens)) - len(sequence.blocks) - len(shared)
        if not self.pool.can_take(shared, fresh):
            return False
        sequence.blocks += self.pool.take(shared, fresh)
        if admitting:
            self._running.add(sequence)
            sequence.computed = len(shared) * self.pool.block_tokens
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
        return True

    def _shares(self, sequence: Sequence) -> bool:
        return self._share_prefixes and sequence.images is None  # two pictures have the same tokens

    def _release(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            self.pool.give_back(sequence.blocks)
            sequence.blocks, sequence.computed = [], 0
            self._on_release(sequence)

    def _count_share(self, chunks: list[Chunk]) -> None:
        """Promoted lines run on credit. The others use what is left over, which earns live calls none."""
        live, batch = self._queues[Priority.LIVE], self._queues[Priority.BATCH]
        lines = [chunk for chunk in chunks if chunk.sequence.priority is Priority.BATCH]
        self._owed += self._limits.batch_share * sum(chunk.width for chunk in chunks)
        self._owed -= sum(chunk.width for chunk in lines if chunk.sequence in live)
        self._owed -= min(max(0, self._owed), sum(chunk.width for chunk in lines if chunk.sequence in batch))
        if {sequence.priority for sequence in chain(live, batch)} != set(Priority):
            self._owed = 0  # nobody is kept waiting by the other kind

    def _promote(self) -> None:
        """Batch lines that are owed a step's worth go ahead of the live calls that have not begun."""
        if self._owed <= self._limits.step_tokens:
            return
        live, batch = self._queues[Priority.LIVE], self._queues[Priority.BATCH]
        promoted = [sequence for sequence in live if sequence.priority is Priority.BATCH]
        due = self._owed - self._limits.step_tokens - sum(map(_gap, promoted))
        slots = math.ceil(2 * self._limits.batch_share * self._limits.max_running) - len(promoted)
        not_begun = [each for each in live if each.priority is Priority.LIVE and each.cached_tokens is None]
        for queue in list(islice(batch, slots)):
            if due <= 0:
                break
            due -= _gap(queue)
            live[queue] = batch.pop(queue)
        for call in not_begun:
            live[call] = live.pop(call)


def _gap(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed
