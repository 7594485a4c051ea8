"""Sets up Triton kernels and CUDA graphs. Each is used only if it matches plain torch on a trial input."""

import gc
import importlib.util
import logging
import os
import shutil
import tempfile
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import torch

from emberline.engine.limits import Limits
from emberline.engine.sequence import Chunk, Sampling, Sequence
from emberline.model.packed.runner import Network
from emberline.model.packed.step import Step
from emberline.model.spec.caches import CacheLayout
from emberline.model.spec.pools import blocks_for
from emberline.model.torch.gpu import graphs
from emberline.model.torch.pools import Pools, plain_pools
from emberline.model.torch.runner import Decoder
from emberline.settings import Settings

_LENGTHS = (70, 21, 4)  # three, so that a CUDA graph needs padding; the first spans several tiles and blocks
_TOKEN_IDS = 97  # the trial uses ids below this, which every vocabulary has
# The allowed error of the logits, relative to their spread. Rounding alone gives a few percent in bfloat16.
_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}

log = logging.getLogger(__name__)

Build = Callable[[Pools], Decoder]


class Disagreement(Exception):
    pass


class Trial:
    """The trial input: one prefill step and one decode step. Together they compile every kernel."""

    def __init__(self, limits: Limits, context_length: int, dtype: torch.dtype) -> None:
        self._tolerance = _TOLERANCES[dtype]
        self._expected: list[torch.Tensor] = []
        self._steps: list[list[Chunk]] = [[], []]
        blocks = count()
        lengths = [min(length, context_length) for length in _LENGTHS[: limits.max_running]]
        for state, length in enumerate(lengths):
            tokens = [(length + at * at) % _TOKEN_IDS for at in range(length)]
            own = list(islice(blocks, blocks_for(length)))[::-1]
            self._steps[0].append(_chunk(tokens[:-1], own, state, 0))
            self._steps[1].append(_chunk(tokens, own, state, length - 1))
        used = next(blocks)
        self.limits = replace(limits, blocks=used, window_blocks=used, states=len(lengths))

    def learn(self, plain: Network) -> None:
        self._expected = self._logits(plain)

    def check(self, network: Network) -> None:
        for logits, expected in zip(self._logits(network), self._expected, strict=True):
            error = float((logits - expected).norm() / expected.norm())
            if not error <= self._tolerance:
                raise Disagreement(f"the logits are {error:.1%} away from plain torch's")

    @torch.inference_mode()
    def _logits(self, network: Network) -> list[torch.Tensor]:
        """Subtracts each row's mean, which does not affect sampling and is very large in some models."""
        by_step = [network(Step(chunks)).cpu().float() for chunks in self._steps]
        return [logits - logits.mean(-1, keepdim=True) for logits in by_step]


def _chunk(tokens: list[int], blocks: list[int], state: int, start: int) -> Chunk:
    sequence = Sequence(tokens, Sampling(max_tokens=1))
    sequence.blocks = sequence.window_blocks = array("i", blocks)
    sequence.state = state
    return Chunk(sequence, start, len(tokens))


@dataclass(frozen=True)
class Placement:
    """The device and dtype that a network runs on, and the sizes of its pools."""

    layout: CacheLayout
    limits: Limits
    context_length: int
    device: torch.device
    dtype: torch.dtype

    def plain_pools(self, limits: Limits) -> Pools:
        return plain_pools(self.layout, limits, self.device, self.dtype)


def serves(settings: Settings, device: torch.device) -> bool:
    """Whether the Triton kernels can be used: on a GPU, or on a CPU under Triton's interpreter."""
    if not settings.tuned or (device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1"):
        return False
    if missing := _what_is_missing(device):
        log.warning("Using plain torch, which is much slower: the GPU kernels need %s", missing)
    return not missing


def checked_network(tuned: Build, plain: Build, placement: Placement) -> Network:
    """Returns the fastest network whose logits match those of plain torch on the trial input."""
    _keep_caches_in_tmp()
    if placement.device.type == "cuda":
        torch.cuda.set_device(placement.device)  # Triton and the graphs use this thread's current device
    trial = Trial(placement.limits, placement.context_length, placement.dtype)
    trial.learn(plain(placement.plain_pools(trial.limits)))
    try:
        return _tuned_network(tuned, placement, trial)
    except Exception as error:
        log.warning(
            "Using plain torch, which is much slower: the GPU kernels failed their check. %s", repr(error)
        )
    gc.collect()  # frees the Triton pools, since both kinds do not fit
    return plain(placement.plain_pools(placement.limits))


def _tuned_network(build: Build, placement: Placement, trial: Trial) -> Network:
    from emberline.model.torch.gpu.pools import DecodeBuffers, TritonPools  # imports Triton

    limits, least = placement.limits, trial.limits
    limits = replace(
        limits, blocks=max(limits.blocks, least.blocks), window_blocks=max(limits.window_blocks, least.blocks)
    )
    eager = build(pools := TritonPools(placement.layout, limits, placement.device, placement.dtype))
    trial.check(eager)
    if not (record := graphs.recorder(placement.device)):
        return eager
    buffers = DecodeBuffers(pools, limits.max_running, blocks_for(placement.context_length))
    try:
        graphed = graphs.GraphedNetwork(eager, buffers, record, limits.max_running)
        trial.check(graphed)
    except Exception as error:
        log.warning("Decoding without CUDA graphs, which is slower: they fail on this model. %s", repr(error))
        return eager
    return graphed


def _what_is_missing(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the triton package"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if device.type == "cuda" and not any(map(shutil.which, compilers)):
        return "a C compiler, with which Triton builds its launcher"
    return None


def _keep_caches_in_tmp() -> None:
    """Triton caches in the home folder, which may be read-only. The cache holds code, so keep it private."""
    if "TRITON_CACHE_DIR" not in os.environ:
        folder = Path(tempfile.gettempdir(), f"emberline-triton-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        is_ours = folder.lstat().st_uid == os.getuid()
        os.environ["TRITON_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp()
