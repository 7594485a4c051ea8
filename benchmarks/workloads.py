"""Fixed workloads for any OpenAI-compatible server. Each returns one figure, and higher is better."""

import asyncio
import json
import time
from dataclasses import dataclass
from random import Random
from statistics import median
from typing import Any

import httpx2

Body = dict[str, Any]

_IN_FLIGHT = 32
_WORDS = [
    ["A", "One", "That", "Our"],
    [
        "clerk",
        "hunter",
        "poet",
        "nurse",
        "driver",
        "queen",
        "thief",
        "student",
        "giant",
        "merchant",
        "priest",
    ],
    ["dropped", "hid", "bought", "cleaned", "built", "burned", "traded", "weighed", "wrapped", "broke"],
    ["the"],
    ["mirror", "drum", "saddle", "candle", "barrel", "compass", "helmet", "blanket", "wagon", "hammer"],
    ["behind", "inside", "beside"],
    ["the"],
    ["mill", "chapel", "orchard", "prison", "school", "castle", "river", "theatre", "garden", "bakery"],
]


@dataclass(frozen=True)
class Timing:
    first_token: float
    whole: float
    tokens: int


@dataclass(frozen=True)
class Client:
    http: httpx2.AsyncClient
    model: str

    async def ask(self, body: Body) -> Timing:
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        began, first_token, tokens = time.perf_counter(), 0.0, 0
        async with self.http.stream("POST", "chat/completions", json=body | streamed) as response:
            async for line in response.raise_for_status().aiter_lines():
                chunk = json.loads(line.removeprefix("data:")) if line.startswith("data: {") else {}
                if not first_token and any(each["delta"].get("content") for each in chunk.get("choices", [])):
                    first_token = time.perf_counter() - began
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
        if not tokens:
            raise RuntimeError("a stream ended without its usage")
        whole = time.perf_counter() - began
        return Timing(first_token or whole, whole, tokens)

    async def ask_all(self, bodies: list[Body]) -> tuple[float, int]:
        """Sends the requests concurrently. Returns the elapsed seconds and the number of output tokens."""
        waiting, began = iter(bodies), time.perf_counter()

        async def take_turns() -> int:
            return sum([(await self.ask(body)).tokens for body in waiting])

        tokens = sum(await asyncio.gather(*(take_turns() for _ in range(_IN_FLIGHT))))
        return time.perf_counter() - began, tokens


def sentences(rng: Random, count: int) -> str:
    """Returns `count` random sentences of nine tokens each."""
    return " ".join(" ".join(map(rng.choice, _WORDS)) + "." for _ in range(count))


def chat(text: str, max_tokens: int, system: str | None = None) -> Body:
    messages = [{"role": "system", "content": system}] if system else []
    return {
        "messages": [*messages, {"role": "user", "content": text}],
        "max_tokens": max_tokens,
        "temperature": 0,
    }


def tale(rng: Random, length: int, max_tokens: int) -> Body:
    return chat(
        f"{sentences(rng, length)}\nTurn these facts into a long tale of twelve full chapters.", max_tokens
    )


def tales(rng: Random, count: int) -> list[Body]:
    return [tale(rng, rng.randint(2, 18), rng.randint(24, 104)) for _ in range(count)]


async def single(client: Client, rng: Random) -> float:
    """Decode tokens per second, with one request at a time. The first token is not counted."""
    timings = [await client.ask(tale(rng, 4, 96)) for _ in range(5)]
    return median((each.tokens - 1) / (each.whole - each.first_token) for each in timings)


async def mixed(client: Client, rng: Random) -> float:
    """Tokens per second over 48 unrelated requests of different lengths."""
    seconds, tokens = await client.ask_all(tales(rng, 48))
    return tokens / seconds


async def prefix(client: Client, rng: Random) -> float:
    """Requests per second over 64 short questions that share one long system prompt."""
    system = f"On record: {sentences(rng, 60)}\nTell if the user's report is on record, and give a reason."
    seconds, _ = await client.ask_all([chat(sentences(rng, 2), 12, system) for _ in range(64)])
    return 64 / seconds


WORKLOADS = {work.__name__: work for work in (single, mixed, prefix)}
