"""Shares the engine among the shards that one worker holds."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Lanes:
    """Only the holder of `turn` starts lines, so shards fill the lanes one after another."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.turn = asyncio.Lock()
        self.shards_held = 0
        self._busy = 0
        self._freed = asyncio.Event()

    async def wait_for_lane(self) -> None:
        await self._wait_until_at_most(self.width - 1)

    async def wait_until_empty(self) -> None:
        await self._wait_until_at_most(0)

    def start(self, group: asyncio.TaskGroup, line: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = group.create_task(line)
        self._busy += 1
        task.add_done_callback(self._free)
        return task

    def _free(self, _: object) -> None:
        self._busy -= 1
        self._freed.set()

    async def _wait_until_at_most(self, busy: int) -> None:
        while self._busy > busy:
            self._freed.clear()
            await self._freed.wait()
