"""Measures the most tokens a second that the host's own work allows, beside a device that takes no time."""

import asyncio
import shlex
import sys
from random import Random
from statistics import median
from typing import Any

import typer

from benchmarks.servers import Server, running
from benchmarks.workloads import chat, sentences

SEQUENCES = 256

_FILTERS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
CASES: dict[str, dict[str, Any]] = {
    "greedy, whole replies": {},
    "top-k and top-p, streamed": _FILTERS | {"stream": True},
    "Qwen2.5's defaults, whole": _FILTERS | {"repetition_penalty": 1.05},
}
_PROMPT_SENTENCES, _SHORT_REPLY = 55, 60


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: int = 200, rounds: int = 3) -> None:
    """`model` gives only its tokenizer."""
    asyncio.run(_measure(model, steps, rounds))


async def _measure(model: str, steps: int, rounds: int) -> None:
    command = f"{shlex.quote(sys.executable)} -m benchmarks.host_server {{model}} {{port}} {{scratch}}"
    print("| Case | Engine thread, ms a step | Event loop, ms | Tokens/s at most |\n|---|---|---|---|")
    async with running(command, model) as server:
        for name, fields in CASES.items():
            costs = [await _cost_of_a_step(server, fields, steps) for _ in range(rounds)]
            engine, loop = map(median, zip(*costs, strict=True))
            # The two threads share Python's lock, so their times add up.
            print(f"| {name} | {engine * 1e3:.1f} | {loop * 1e3:.1f} | {SEQUENCES / (engine + loop):,.0f} |")


async def _cost_of_a_step(server: Server, fields: dict[str, Any], steps: int) -> tuple[float, float]:
    """Long replies less short ones, which leaves out what a request and its prompt cost."""
    short, long = [await _cpu_seconds(server, fields, _SHORT_REPLY + more) for more in (0, steps)]
    return (long[0] - short[0]) / steps, (long[1] - short[1]) / steps


async def _cpu_seconds(server: Server, fields: dict[str, Any], tokens: int) -> tuple[float, float]:
    def so_far() -> tuple[float, float]:
        assert server.process
        seconds = {each.id: each.user_time + each.system_time for each in server.process.threads()}
        loop = seconds.pop(server.process.pid)
        return sum(seconds.values()), loop

    async def ask() -> None:
        body = chat(sentences(Random(), _PROMPT_SENTENCES), tokens) | fields | {"ignore_eos": True}
        (await server.client.http.post("chat/completions", json=body)).raise_for_status()

    before = so_far()
    await asyncio.gather(*(ask() for _ in range(SEQUENCES)))
    after = so_far()
    return after[0] - before[0], after[1] - before[1]


if __name__ == "__main__":
    typer.run(main)
