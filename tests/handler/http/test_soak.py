"""The real model under ten times the calls that it can run at once. SOAK_SECONDS sets the length."""

import asyncio
import os
import random
import time
from collections import Counter
from statistics import median

import httpx2
import psutil
import pytest

from tests.support.batches import numbered, rows, submit, wait
from tests.support.processes import serve_process
from tests.support.running import CHAT, Running, json_lines
from tests.support.serving import client_for, user

SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
RUNNING, WAITING = 8, 24
CALLERS = 10 * RUNNING
LINES = SECONDS // 3
MB = 2**20
MOST_GROWTH = 16 * MB
WORDS = ["river", "stone", "light", "engine", "winter", "market", "paper", "orange", "signal", "garden"]
BAD_BODIES = [
    b"{",
    b"[" * 5000,
    b"\xff\x00\xfe",
    b'{"messages": []}',
    b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
    b'{"messages": [{"role": "user", "content": "Hi"}], "temperature": NaN}',
    b'{"messages": [{"role": "user", "content": "%b"}]}' % (b"word " * 100_000),
]


def question(chance):
    text = " ".join(chance.choices(WORDS, k=chance.randint(3, 60)))
    return {"messages": user(f"Write about {text}"), "max_tokens": chance.randint(1, 32)}


async def whole(http, chance):
    return (await http.post(CHAT, json=question(chance) | {"n": chance.choice([1, 1, 2])})).status_code


async def streamed(http, chance):
    response = await http.post(CHAT, json=question(chance) | {"stream": True})
    assert response.status_code != 200 or response.text.endswith("data: [DONE]\n\n")
    return response.status_code


async def leaves_in_mid_stream(http, chance):
    body = question(chance) | {"stream": True, "max_tokens": 500, "ignore_eos": True}
    async with http.stream("POST", CHAT, json=body) as response:
        frames = chance.randint(1, 6)
        async for line in response.aiter_lines():
            if (frames := frames - line.startswith("data:")) == 0:
                return "left"
        return response.status_code


async def leaves_while_waiting(http, chance):
    try:
        return (await http.post(CHAT, json=question(chance), timeout=chance.uniform(0.05, 2))).status_code
    except httpx2.TimeoutException:
        return "left"


async def bad(http, chance):
    body = chance.choice(BAD_BODIES)
    return (await http.post(CHAT, content=body, headers={"Content-Type": "application/json"})).status_code


async def keep_calling(url, chance, until, outcomes):
    # No idle connection is kept, since the server may close one just as it is used again.
    limits = httpx2.Limits(max_keepalive_connections=0)
    async with httpx2.AsyncClient(base_url=url, timeout=300, limits=limits, verify=False) as http:
        while time.monotonic() < until:
            [call] = chance.choices(
                [whole, streamed, leaves_in_mid_stream, leaves_while_waiting, bad], [3, 3, 2, 1, 1]
            )
            outcomes[outcome := await call(http, chance)] += 1
            if outcome == 429:
                await asyncio.sleep(chance.uniform(0.5, 1.5))  # about what Retry-After says


async def soak(server):
    """How the calls ended, and the server's memory in each second."""
    outcomes, memory, until = Counter(), [], time.monotonic() + SECONDS
    async with asyncio.TaskGroup() as group:
        for seed in range(CALLERS):
            group.create_task(keep_calling(server.url, random.Random(seed), until, outcomes))
        while time.monotonic() < until:
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
            await asyncio.sleep(1)
    return outcomes, memory


@pytest.mark.slow
def test_overload_breaks_nothing_and_leaks_nothing(tmp_path):
    # A pool that is full within seconds, so that its filling is not taken for a leak, and calls preempt.
    settings = {"max_running": RUNNING, "max_waiting": WAITING, "kv_cache_mb": 32}
    with serve_process(tmp_path, **settings) as (url, process), httpx2.Client(base_url=url) as http:
        server, client = Running(http.base_url.port, process, tmp_path, http), client_for(url)
        batch = submit(client, numbered(LINES, max_tokens=8))
        outcomes, memory = asyncio.run(soak(server))
        during = client.batches.retrieve(batch.id).request_counts.completed
        batch = wait(client, batch, seconds=1200)
        done = [row["custom_id"] for row in rows(client, batch.output_file_id)]
        server.wait_until_idle()
        after, errors = (
            server.metrics(),
            [each for each in json_lines(server.log()) if each["level"] == "ERROR"],
        )
    quarters = [median(memory[n * len(memory) // 4 : (n + 1) * len(memory) // 4]) for n in range(4)]
    figures = {
        "seconds, callers": f"{SECONDS}, {CALLERS}",
        "calls": f"{outcomes.total()}: {dict(outcomes.most_common())}",
        "tokens made": int(after["generated_tokens_total"]),
        "median memory by quarter, MiB": [round(quarter / MB) for quarter in quarters],
        "KV blocks held afterwards": f"{after['kv_blocks_used']:.0f} of {after['kv_blocks']:.0f}",
        "batch lines": f"{len(done)} of {LINES}; {during} under load",
    }
    print("".join(f"\nsoak: {name}: {value}" for name, value in figures.items()))
    assert outcomes.keys() == {200, 400, 429, "left"}
    assert (errors, after["broken_streams_total"]) == ([], 0)
    assert quarters[3] - quarters[1] < MOST_GROWTH
    assert (batch.status, done) == ("completed", [f"id-{n}" for n in range(LINES)])
