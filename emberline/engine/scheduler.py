"""Decides whose tokens each step computes."""

from collections.abc import Callable
from dataclasses import dataclass

from emberline.engine.blocks import BlockPool
from emberline.engine.runner import Chunk
from emberline.engine.sequence import Sequence
from emberline.protocol.events import Priority

_CALM_STEPS = 64  # that pass before a step which ran out of memory may grow again


@dataclass(frozen=True)
class Limits:
    blocks: int
    step_tokens: int
    max_running: int
    block_tokens: int = 16
    patience: int = 256  # steps that the oldest batch line may go without a token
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
        self._lines: dict[Priority, dict[Sequence, None]] = {priority: {} for priority in Priority}
        self._running: set[Sequence] = set()
        self._steps_passed_over = 0
        self._budget = _Budget(limits.step_tokens)

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def add(self, sequence: Sequence) -> None:
        longest = sequence.prompt_length + sequence.sampling.max_tokens - 1  # the last is never computed
        if not sequence.tokens or self.pool.blocks_for(longest) > self.pool.size:
            raise ValueError(f"a sequence of {longest} tokens cannot run in this pool")
        self._lines[sequence.priority][sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        for line in self._lines.values():
            line.pop(sequence, None)
        if not self:
            self._budget.reset()

    def schedule(self) -> list[Chunk]:
        self._promote_starved()
        line, live = self._line(), self._lines[Priority.LIVE]
        # Batch lines sit out a step that a live call's first token waits for, which keeps that step short.
        is_urgent = any(each.priority is Priority.LIVE and not each.output_length for each in live)
        chunks, budget = [], self._budget.spend()
        for place, sequence in enumerate(line[: len(live)] if is_urgent else line):
            if not budget or not self._make_room(sequence, line, place):
                break
            start = sequence.computed
            end = sequence.computed = min(len(sequence.tokens), start + budget)
            if self._shares(sequence):
                # Published before it is computed, so that prompts which arrive together share it too.
                self.pool.publish(sequence, start, end)
            chunks.append(Chunk(sequence, start, end))
            budget -= end - start
        return chunks

    def record(self, sequence: Sequence, token: int) -> None:
        sequence.tokens.append(token)
        if sequence is self._oldest_batch_line():
            self._steps_passed_over = 0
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
        for sequence in reversed(self._line()):
            self._release(sequence)
        self._budget.halve(tokens)
        return True

    def _retract(self, chunk: Chunk) -> None:
        """What it was to write must never be found."""
        self.pool.unpublish(chunk.sequence.blocks[chunk.start // self.pool.block_tokens :])

    def _line(self) -> list[Sequence]:
        return [sequence for priority in Priority for sequence in self._lines[priority]]

    def _make_room(self, sequence: Sequence, line: list[Sequence], place: int) -> bool:
        victims = (line[at] for at in range(len(line) - 1, place, -1) if line[at] in self._running)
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

    def _promote_starved(self) -> None:
        """Live calls come first, but an endless run of them must not stop a batch altogether."""
        oldest = self._oldest_batch_line()
        self._steps_passed_over = self._steps_passed_over + 1 if oldest else 0
        if oldest and self._steps_passed_over > self._limits.patience and not self._has_promoted():
            self._lines[Priority.LIVE][oldest] = self._lines[Priority.BATCH].pop(oldest)
            self._steps_passed_over = 0

    def _has_promoted(self) -> bool:
        return any(sequence.priority is Priority.BATCH for sequence in self._lines[Priority.LIVE])

    def _oldest_batch_line(self) -> Sequence | None:
        return next(iter(self._lines[Priority.BATCH]), None)
