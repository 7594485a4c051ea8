"""The measurements of `benchmarks.gpu` that need a process of their own. Each prints its figures as JSON."""

import asyncio
import json
import os
import sys
import time
from typing import Any

import torch

from emberline.engine.loop import Engine, Token
from emberline.engine.runner import LoadedModel
from emberline.engine.sequence import Sampling, Sequence
from emberline.model.loading import load_model
from emberline.model.torch import hardware
from emberline.protocol.errors import ApiError
from emberline.settings import Settings

Figures = dict[str, Any]
Request = tuple[list[int], int]  # a prompt, and the length of its reply


def stream(folder: str, request: Request, long: Request, started: float) -> Figures:
    model = load_model(Settings(model=folder))
    times = _serve(model, [request])
    start = time.time()
    prompt_seconds = _serve(model, [long])[0] - start
    return {
        "network": _network(model),
        "first_token_seconds": times[0] - started,
        "tokens_a_second": (len(times) - 1) / (times[-1] - times[0]),
        "prompt_tokens_a_second": len(long[0]) / prompt_seconds,
    }


def crowd(folder: str, warm_up: list[Request], requests: list[Request]) -> Figures:
    model = load_model(Settings(model=folder))
    _serve(model, warm_up)
    start = time.time()
    times = _serve(model, requests)
    return {"network": _network(model), "tokens": len(times), "seconds": times[-1] - start}


def served(folder: str, requests: list[Request]) -> Figures:
    """Tokens a second through `emberline serve`, for each way of sampling and replying."""
    from benchmarks.host import CASES  # only this part needs the server's packages
    from benchmarks.servers import ours, running

    async def ask(http: Any, prompt: list[int], length: int, fields: dict[str, Any]) -> None:
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True} | fields
        if '"finish_reason":"length"' not in (reply := (await http.post("completions", json=body)).text):
            raise RuntimeError(f"a call failed: {reply[-300:]}")

    async def measure() -> Figures:
        figures = {}
        async with running(ours(folder), "random") as server:
            for case, fields in CASES.items():
                start = time.time()
                await asyncio.gather(*(ask(server.client.http, *request, fields) for request in requests))
                figures[case] = sum(length for _, length in requests) / (time.time() - start)
        return figures

    return asyncio.run(measure())


def theirs(folder: str, warm_up: list[Request], requests: list[Request], patience: float) -> Figures:
    """transformers' continuous batching with its defaults. `tokens` counts the replies that ended in time."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    device = hardware.choose_device("auto")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=hardware.choose_dtype("auto", device)).to(
        device
    )
    options = {}
    if device.type == "cpu":  # on a CPU, transformers would size its cache from all of the machine's memory
        from transformers import ContinuousBatchingConfig

        options["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), **options)
    manager.warmup()
    manager.start()
    _serve_theirs(manager, warm_up, float("inf"))
    start = time.time()
    tokens = _serve_theirs(manager, requests, start + patience)
    return {"attention": model.config._attn_implementation, "tokens": tokens, "seconds": time.time() - start}


def _serve(model: LoadedModel, requests: list[Request]) -> list[float]:
    """Runs the requests, and returns the time at which each token arrived."""
    engine, times = Engine(model.runner, model.limits), []

    def listen(token: Token | ApiError) -> None:
        if isinstance(token, ApiError):
            raise token
        times.append(time.time())

    engine.submit([Sequence(prompt, Sampling(length)) for prompt, length in requests], listen)
    engine.step()
    while engine.scheduler:
        engine.step()
    return times


def _serve_theirs(manager: Any, requests: list[Request], deadline: float) -> int:
    for prompt, length in requests:
        manager.add_request(prompt, max_new_tokens=length)
    lengths = []
    while len(lengths) < len(requests) and time.time() < deadline:
        result = manager.get_result(timeout=0.1)
        if (result and result.error) or not manager.is_running():
            raise RuntimeError(f"transformers failed: {result and result.error}")
        if result and result.is_finished():
            lengths.append(len(result.generated_tokens))
    return sum(lengths)


def _network(model: LoadedModel) -> str:
    return type(model.runner.network).__name__


if __name__ == "__main__":
    with torch.no_grad():
        runs = {"stream": stream, "crowd": crowd, "served": served, "theirs": theirs}
        figures = runs[sys.argv[1]](**json.load(sys.stdin))
    print(json.dumps(figures), flush=True)
    os._exit(0)  # does not wait for transformers' thread, which may still be generating
