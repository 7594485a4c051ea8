"""The GPU path: Triton kernels and CUDA graphs, each used only if it agrees with plain torch."""

import gc
import importlib.util
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from emberline.engine.scheduler import Limits
from emberline.model.gpu.trial import Trial
from emberline.model.pools import KvShape, Pool
from emberline.model.pools.plain import PlainPool
from emberline.model.torch.gpu import graphs
from emberline.model.torch.runner import Decoder, Network
from emberline.settings import Settings

log = logging.getLogger(__name__)

Build = Callable[[Pool], Decoder]


@dataclass(frozen=True)
class Site:
    """Where a network runs, and how much it must hold."""

    shape: KvShape
    limits: Limits
    context_length: int
    device: torch.device
    dtype: torch.dtype


def serves(settings: Settings, device: torch.device) -> bool:
    """On a CPU too, under Triton's interpreter."""
    if not settings.tuned or (device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1"):
        return False
    if missing := _what_is_missing(device):
        log.warning("Using plain torch, which is much slower: the GPU kernels need %s", missing)
    return not missing


def checked_network(tuned: Build, plain: Build, site: Site) -> Network:
    """The fastest network that gives the plain one's logits on a short input."""
    _keep_caches_in_tmp()
    if site.device.type == "cuda":
        torch.cuda.set_device(site.device)  # Triton and the graphs use this thread's current device
    trial = Trial(site.limits, site.context_length, site.dtype)
    trial.learn(
        plain(PlainPool(site.shape, replace(site.limits, blocks=trial.blocks), site.device, site.dtype))
    )
    try:
        return _tuned_network(tuned, site, trial)
    except Exception as error:
        log.warning(
            "Using plain torch, which is much slower: the GPU kernels failed their check. %s", repr(error)
        )
    gc.collect()  # there is room for only one pool
    return plain(PlainPool(site.shape, site.limits, site.device, site.dtype))


def _tuned_network(build: Build, site: Site, trial: Trial) -> Network:
    from emberline.model.torch.gpu.kv_pool import TritonPool  # imports Triton

    limits = replace(site.limits, blocks=max(site.limits.blocks, trial.blocks))
    pool = TritonPool(site.shape, limits, site.device, site.dtype)
    eager = build(pool)
    trial.check(eager)
    if not (record := graphs.recorder(site.device)):
        return eager
    try:
        graphed = graphs.GraphedNetwork(eager, pool, record, limits, site.context_length)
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
    """Triton's default is the home folder, which may be read-only. The cache is code, so it is private."""
    if "TRITON_CACHE_DIR" not in os.environ:
        folder = Path(tempfile.gettempdir(), f"emberline-triton-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        is_ours = folder.lstat().st_uid == os.getuid()
        os.environ["TRITON_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp()
