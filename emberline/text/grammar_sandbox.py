"""Tries each new grammar in a child process, before the server compiles it.

A small schema can make llguidance overflow its stack, fill the memory or run for minutes, and a thread
cannot be stopped. The child has limits on all three, and what stayed within them there will do so here.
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
_MOST_VERDICTS = 4096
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

# None is asyncio's own pool, which every request needs. A known grammar waits for no trial, and a live
# call's never waits behind a batch's.
_trying = {
    Priority.LIVE: ThreadPoolExecutor(_MOST_AT_ONCE, "grammar-trial"),
    Priority.BATCH: ThreadPoolExecutor(2, "grammar-trial-batch"),
}
_compiling = ThreadPoolExecutor(_MOST_AT_ONCE, "grammar")
_sizing_stack = threading.Lock()
_idle: list["subprocess.Popen[bytes]"] = []  # they end when their input does, so with this process
_verdicts: OrderedDict[bytes, str] = OrderedDict()
_turns: "WeakValueDictionary[bytes, threading.Lock]" = WeakValueDictionary()  # so that twins cost one trial


async def find_fault(larks: list[str], priority: Priority) -> str:
    """Why these grammars, which share one allowance, must not be compiled here. Empty if they may be."""
    line = json.dumps(larks).encode() + b"\n"
    key = hashlib.sha256(line).digest()
    if (known := _verdicts.get(key)) is not None:
        return known
    turn = _turns.setdefault(key, threading.Lock())
    return await asyncio.wrap_future(_trying[priority].submit(_judge, key, line, turn))


async def on_deep_stack(work: Callable[[], T]) -> T:
    """Runs on a thread with more stack than a trial has, whatever the platform's default."""
    with _sizing_stack:
        usual = threading.stack_size(2 * grammar_child.MAX_STACK_BYTES)
        try:
            future = _compiling.submit(work)  # which is where the pool starts its threads
        finally:
            threading.stack_size(usual)
    return await asyncio.wrap_future(future)


def _judge(key: bytes, line: bytes, turn: threading.Lock) -> str:
    with turn:
        if (verdict := _verdicts.get(key)) is None:
            verdict = _verdicts[key] = _try(line)
            if len(_verdicts) > _MOST_VERDICTS:
                _verdicts.popitem(last=False)
        return verdict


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
        raise Unavailable(f"The process that tries grammars ended with status {child.returncode}.")
    return _try(line)


def _start_child() -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", grammar_child.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Writing a backtrace takes memory, just when there is none.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # so that Ctrl-C reaches only the server
        )
    except OSError as error:
        raise Unavailable(f"The process that tries grammars cannot be started: {error}") from error
