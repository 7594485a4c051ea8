"""The worker: takes queue messages and runs shards through the request path, with blocking I/O on threads."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# asyncio's default pool is small, and long polls and planning must not delay a lease renewal or a live call.
_THREADS = ThreadPoolExecutor(32, thread_name_prefix="batch")


async def in_thread(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    context = contextvars.copy_context()  # for the log's fields
    return await asyncio.get_running_loop().run_in_executor(
        _THREADS, lambda: context.run(call, *args, **kwargs)
    )
