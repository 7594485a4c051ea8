"""Times one stream on work that mostly copies its prompt, with drafts and without, and checks the text."""

import asyncio
import shlex
import time
from collections import defaultdict
from statistics import median
from typing import Annotated

import typer

from benchmarks.servers import ours, running
from benchmarks.workloads import Body, chat

_PARAGRAPH = (
    "The harbour town had grown up around its fish market, and for three centuries the market set the hours "
    "that evryone kept. Boats came in before dawn, the auction began at five, and by nine the stalls were "
    "washed and empty. When the railway arived in 1871, the catch could reach the capital on the same day, "
    "and prices doubled within a year. The merchants built tall houses on the hill, while the crews stayed "
    "in the narrow lanes below. Today only a dozen boats remain, but the bell is still rung each morning, "
    "and visitors who are willing to get up early can watch the auction from a galery above the hall."
)
_NOTICE = (
    "Order confirmation. Thank you for your purchase of the Ridgeline Folding Camp Table from Northwind "
    "Outdoor Supply. Your order number is NW-48213-77. The parcel left our warehouse on 14 March 2025, and "
    "will be delivered to 27 Alder Lane, Port Townsend. We have charged $184.50 to your card."
)
_FIELDS = (
    "product_name",
    "seller_name",
    "order_number",
    "shipping_date",
    "delivery_address",
    "amount_charged",
)
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string"} for name in _FIELDS},
    "required": _FIELDS,
    "additionalProperties": False,
}
TASKS: dict[str, Body] = {
    "spelling": chat(
        f"Correct the spelling of this paragraph. Reply with the paragraph alone.\n\n{_PARAGRAPH}", 200
    ),
    "extraction": chat(f"Extract {', '.join(_FIELDS)} as JSON.\n\n{_NOTICE}", 200)
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": _SCHEMA}}},
}


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    peer: Annotated[list[str] | None, typer.Option(help="NAME=COMMAND, with {port} in the command.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    entrants = {"Emberline, no drafts": f"{ours(model)} --no-drafts", "Emberline": ours(model)}
    entrants |= dict(each.split("=", 1) for each in peer or [])
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    texts: dict[tuple[str, str], set[str]] = defaultdict(set)
    for _ in range(rounds):
        for name, command in entrants.items():
            for task, (speed, text) in asyncio.run(_run_tasks(command, model)).items():
                speeds[task, name].append(speed)
                texts[task, name].add(text)
    for (task, name), values in sorted(speeds.items()):
        said = " or ".join(map(shlex.quote, texts[task, name]))
        print(f"{task}, {name}: {median(values):.1f} tokens/s, saying {said}")
    if any(texts[task, "Emberline"] != texts[task, "Emberline, no drafts"] for task in TASKS):
        raise SystemExit("Drafts changed a reply.")


async def _run_tasks(command: str, model: str) -> dict[str, tuple[float, str]]:
    """A first call caches the prompt and compiles the grammar, so the second is nearly all decoding."""
    results = {}
    async with running(command, model) as server:
        for task, body in TASKS.items():
            await server.client.http.post("chat/completions", json=body | {"model": model, "max_tokens": 1})
            began = time.perf_counter()
            response = await server.client.http.post("chat/completions", json=body | {"model": model})
            seconds, reply = time.perf_counter() - began, response.raise_for_status().json()
            results[task] = (
                reply["usage"]["completion_tokens"] / seconds,
                reply["choices"][0]["message"]["content"],
            )
    return results


if __name__ == "__main__":
    typer.run(main)
