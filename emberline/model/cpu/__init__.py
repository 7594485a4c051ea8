"""Loads the C kernels. They sum in a fixed order, so a row's result never depends on the other rows."""

import functools
import importlib
import logging
import os
from contextlib import suppress
from types import ModuleType
from typing import Any

from emberline.model.spec.machine import Processor
from emberline.model.spec.quantisation import BITS, Kind
from emberline.settings import Settings

log = logging.getLogger(__name__)

# torch's own variable rules out the same instructions here.
_ALLOWED = {"avx2": ("avx2", "portable"), "default": ("dotprod", "portable")}


def builds() -> list[str]:
    """The C source is built once for each instruction set. These are the builds that can run, best first."""
    if not _import("portable"):
        with suppress(ImportError):
            importlib.import_module("torch")  # it brings OpenMP's runtime, which the machine may lack
    names = portable.builds().split() if (portable := _import("portable")) else []
    allowed = _ALLOWED.get(os.environ.get("ATEN_CPU_CAPABILITY", ""), names)
    return [name for name in names if name in allowed]


def _import(build: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}._{build}")
    except ImportError:
        return None


@functools.cache
def _load() -> ModuleType | None:
    for build in builds():
        if module := _import(build):
            return module
    log.warning("Using torch, which is slower: the CPU kernels need a C compiler with OpenMP at install time")
    return None


def serves(settings: Settings, on: Processor) -> bool:
    return settings.tuned and on.is_cpu and on.itemsize == 4 and _load() is not None


def is_exact(settings: Settings) -> bool:
    """Whether the inputs of products, and the KV cache, must stay in float32. Rounding them is faster."""
    return settings.dtype == "float32"


def kv_itemsize(settings: Settings, on: Processor) -> int:
    return 2 if serves(settings, on) and not is_exact(settings) else on.itemsize


def kernels() -> Any:
    """The C module. Each function takes a thread count and arrays, and writes into its last argument.

    NumPy has no bfloat16, so the kernels take that as uint16.
    """
    return _load()


def quantised(kind: Kind, outputs: int, group: int, *arrays: Any) -> tuple[Any, ...]:
    """A quantised matrix as the kernels take it. The arrays are its codes, scales, zeros and order."""
    return 1 + list(BITS).index(kind), outputs, group, *arrays  # as matrix.h numbers the kinds
