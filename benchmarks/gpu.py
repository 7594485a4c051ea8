"""Measures GPU start-up, decode speed and throughput on random weights: `python -m benchmarks.gpu`."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_models import LARGE, SMALL, TINY, Config, Kind, save_random, stored_bytes
from benchmarks.gpu_runs import Figures, Request
from emberline.model.spec.machine import MIB
from emberline.model.torch import hardware

GB = 1e9
SECONDS_IN_ALL = 550
SHARE_OF_BANDWIDTH, TIMES_TRANSFORMERS, SECONDS_BEYOND_READING = 0.7, 1.5, 15


@dataclass(frozen=True)
class Sizes:
    small: Config
    large: Config
    requests: int
    lengths: tuple[int, int]
    stream: tuple[int, int]  # tokens in and out
    prompt: int


FULL_SIZES, TINY_SIZES = (
    Sizes(SMALL, LARGE, 256, (100, 1024), (128, 256), 2048),
    Sizes(TINY, TINY, 3, (2, 6), (4, 3), 12),
)


class Benchmark:
    def __init__(self, sizes: Sizes, folder: Path) -> None:
        self.figures: dict[str, Figures] = {}
        self._sizes, self._folder, self._rng = sizes, folder, random.Random(0)
        self._device = hardware.choose_device("auto")
        self._deadline = time.time() + SECONDS_IN_ALL

    def crowd(self) -> None:
        model, (least, most) = self._save("small", self._sizes.small), self._sizes.lengths
        lengths = [
            (self._rng.randint(least, most), self._rng.randint(least, most))
            for _ in range(self._sizes.requests)
        ]
        load = {
            "folder": str(model),
            "warm_up": [self._request(least, 4) for _ in range(2)],
            "requests": [self._request(*pair) for pair in lengths],
        }
        ours = self._measure("crowd", "crowd", **load)
        speed = ours["tokens"] / ours["seconds"]
        print(f"{len(lengths)} requests: {speed:.0f} tokens/s, on the {ours['network']}")
        theirs = self._measure("theirs", "theirs", **load, patience=max(100, 1.6 * ours["seconds"]))
        ratio, ended = theirs["seconds"] / ours["seconds"], theirs["tokens"] >= ours["tokens"]
        _judge(
            f"{'' if ended else 'More than '}{ratio:.2f} times transformers, which on {theirs['attention']} "
            f"{'took' if ended else 'was stopped after'} {theirs['seconds']:.1f} s",
            f"{TIMES_TRANSFORMERS} times",
            ratio >= TIMES_TRANSFORMERS,
        )

    def served(self) -> None:
        model, (least, most) = self._save("small", self._sizes.small), self._sizes.lengths
        requests = [self._request(least, (least + most) // 2) for _ in range(self._sizes.requests)]
        speeds = self._measure("served", "served", folder=str(model), requests=requests)
        for case, speed in speeds.items():
            print(f"{len(requests)} calls over HTTP, {case}: {speed:.0f} tokens/s")

    def stream(self, kind: Kind = "bf16") -> None:
        name, disk = ("stream", "disk") if kind == "bf16" else (kind, f"{kind}_disk")
        size, read_a_token = stored_bytes(self._sizes.large, kind)
        print(f"The large model in {kind}, {size / GB:.1f} GB")
        if size + 2 * GB > min(hardware.free_bytes(self._device), shutil.disk_usage(self._folder).free):
            print("One stream and start-up: skipped, as the model does not fit the card or the disk")
            return
        model = self._save(name, self._sizes.large, kind)
        reading = self.figures[disk] = {"seconds": _seconds_to_read(model)}
        _drop_from_page_cache(model)
        requests = {
            "request": self._request(*self._sizes.stream),
            "long": self._request(self._sizes.prompt, 1),
        }
        try:
            ours = self._measure(name, "stream", folder=str(model), **requests, started=time.time())
        finally:
            shutil.rmtree(model)  # the next one may need the room
        _judge(
            f"First token: {ours['first_token_seconds']:.1f} s; reading alone: {reading['seconds']:.1f} s",
            f"{SECONDS_BEYOND_READING} s more",
            ours["first_token_seconds"] <= reading["seconds"] + SECONDS_BEYOND_READING,
        )
        print(f"A prompt of {self._sizes.prompt} tokens: {ours['prompt_tokens_a_second']:.0f} tokens/s")
        print(f"One stream: {ours['tokens_a_second']:.1f} tokens/s, on the {ours['network']}")
        if self._device.type == "cuda":
            card = torch.cuda.get_device_properties(self._device)
            # The clock rate is in kHz, and the memory makes two transfers per cycle.
            limit = 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8
            share = ours["share_of_bandwidth"] = ours["tokens_a_second"] * read_a_token / limit
            _judge(
                f"{share:.0%} of the rated {limit / GB:.0f} GB/s",
                f"{SHARE_OF_BANDWIDTH:.0%}",
                share >= SHARE_OF_BANDWIDTH,
            )

    def _save(self, name: str, config: Config, kind: Kind = "bf16") -> Path:
        save_random(self._folder / name, config, self._device, kind)
        torch.cuda.empty_cache()
        return self._folder / name

    def _request(self, tokens_in: int, tokens_out: int) -> Request:
        return self._rng.choices(range(self._sizes.small["vocab_size"]), k=tokens_in), tokens_out

    def _measure(self, name: str, run: str, **arguments: Any) -> Figures:
        """Runs one measurement of `gpu_runs` in a new process, with an empty Triton cache."""
        caches = {"TRITON_CACHE_DIR": str(self._folder / f"triton-{name}"), "HF_HUB_OFFLINE": "1"}
        output = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.gpu_runs", run],
            input=json.dumps(arguments),
            text=True,
            cwd=Path(__file__).parents[1],
            env=os.environ | caches,
            timeout=max(1, self._deadline - time.time()),
        )
        self.figures[name] = json.loads(output.splitlines()[-1])
        return self.figures[name]


PARTS = {
    "stream": Benchmark.stream,
    "crowd": Benchmark.crowd,
    "served": Benchmark.served,
    "fp8": partial(Benchmark.stream, kind="fp8"),
    "int4": partial(Benchmark.stream, kind="int4"),
}


def _judge(finding: str, target: str, met: bool) -> None:
    print(f"{finding} (target: {target}; {'met' if met else 'MISSED'})")


def _drop_from_page_cache(model: Path) -> None:
    for path in model.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _seconds_to_read(model: Path) -> float:
    def read(path: Path) -> None:
        buffer = bytearray(8 * MIB)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    _drop_from_page_cache(model)
    start = time.time()
    with ThreadPoolExecutor(8) as readers:
        list(readers.map(read, model.glob("*.safetensors")))
    return time.time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only show that the code runs, on any device")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=PARTS,
        default=list(PARTS),
        help="stream is the 8B model, fp8 and int4 are the same quantised, and crowd and served the 0.6B",
    )
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()
    if not (options.tiny or torch.cuda.is_available()):
        print("Skipped: there is no GPU.")
        return
    sys.stdout.reconfigure(line_buffering=True)
    print(
        f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
    )
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(TINY_SIZES if options.tiny else FULL_SIZES, Path(folder))
        for part in options.only:
            try:
                PARTS[part](benchmark)
            except subprocess.SubprocessError as error:  # the other parts may still succeed
                failures.append(str(error))
    if options.json:
        options.json.write_text(json.dumps(benchmark.figures, indent=2))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
