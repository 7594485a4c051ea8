"""Compiles each new grammar in a child process first (a trial), before the server compiles it.

A small schema can make llguidance overflow its stack, exhaust memory or run for minutes, and a thread cannot
be stopped. The child has limits on all three, so a grammar that passes is safe for the server.
"""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from emberline.protocol.base import Priority
from emberline.protocol.errors import Unavailable
from emberline.text import grammar_child

T = TypeVar("T")

_MOST_AT_ONCE = 8
_MOST_RESULTS = 4096
_TOO_DEEP = (
    f"it is nested too deeply to compile in the limit of {grammar_child.MAX_STACK_BYTES >> 20} MiB of stack"
)
_TAKES_MORE = "compiling it takes more than the limit of"
_DEATHS: dict[int, str] = {
    signal.SIGPROF: f"{_TAKES_MORE} {grammar_child.MAX_CPU_SECONDS} s of CPU time",
    signal.SIGABRT: f"{_TAKES_MORE} {grammar_child.MAX_MEMORY_BYTES >> 20} MiB of memory",
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,
}

# These pools are separate from asyncio's default pool, which every request needs, and from each other:
# a known grammar never waits for a trial, and a live call's trial never waits behind a batch line's.
_trying = {
    Priority.LIVE: ThreadPoolExecutor(_MOST_AT_ONCE, "grammar-trial"),
    Priority.BATCH: ThreadPoolExecutor(2, "grammar-trial-batch"),
}
_compiling = ThreadPoolExecutor(_MOST_AT_ONCE, "grammar")
_sizing_stack = threading.Lock()
_idle: list["subprocess.Popen[bytes]"] = []  # each exits when its stdin closes, so with this process
_results: OrderedDict[bytes, str] = OrderedDict()
# One lock per grammar, so that concurrent requests with the same grammar share one trial.
_locks: "WeakValueDictionary[bytes, threading.Lock]" = WeakValueDictionary()


async def find_fault(larks: list[str], priority: Priority) -> str:
    """Why the server must not compile these grammars, or "" if it may. They share one set of limits."""
    line = json.dumps(larks).encode() + b"\n"
    key = hashlib.sha256(line).digest()
    if (known := _results.get(key)) is not None:
        return known
    lock = _locks.setdefault(key, threading.Lock())
    return await asyncio.wrap_future(_trying[priority].submit(_judge, key, line, lock))


async def on_deep_stack(work: Callable[[], T]) -> T:
    """Run `work` on a thread with more stack than the child has, whatever the platform's default."""
    with _sizing_stack:
        usual = threading.stack_size(2 * grammar_child.MAX_STACK_BYTES)
        try:
            future = _compiling.submit(work)  # the pool starts its threads inside `submit`
        finally:
            threading.stack_size(usual)
    return await asyncio.wrap_future(future)


def _judge(key: bytes, line: bytes, lock: threading.Lock) -> str:
    with lock:
        if (result := _results.get(key)) is None:
            result = _results[key] = _try(line)
            if len(_results) > _MOST_RESULTS:
                _results.popitem(last=False)
        return result


def _try(line: bytes) -> str:
    try:
        child, is_new = _idle.pop(), False
    except IndexError:
        child, is_new = _start_child(), True
    assert child.stdin
    assert child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(line)
        child.stdin.flush()
    if answer := child.stdout.readline():
        _idle.append(child)
        return str(json.loads(answer))
    child.communicate()
    if fault := _DEATHS.get(-child.returncode):
        return fault
    if is_new:  # it was killed or could not start, which says nothing about the grammar
        raise Unavailable(f"The grammar checker exited with status {child.returncode}. Try again.")
    return _try(line)


def _start_child() -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", grammar_child.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A backtrace needs memory, which the child may just have run out of.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # so that Ctrl-C reaches only the server
        )
    except OSError as error:
        raise Unavailable(f"The grammar checker's process cannot be started: {error}") from error
