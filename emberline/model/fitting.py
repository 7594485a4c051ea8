"""Fits a model and its KV pool to the memory that is there."""

from dataclasses import replace

import torch

from emberline.engine.scheduler import Limits
from emberline.model import hardware
from emberline.model.hardware import MIB
from emberline.model.pools import KvShape
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 4096
_CPU_SPARE_BYTES = 96 * MIB


def check_weights_fit(needed: int, settings: Settings, device: torch.device) -> None:
    """Beforehand, because running out of host memory is a kill and not an error."""
    if needed > (free := hardware.free_bytes(device)):
        raise SetupError(
            f"The model {settings.model!r} needs {needed // MIB} MB, and {device} has {free // MIB} MB free."
        )


def fit_pool(
    shape: KvShape, native_context: int, settings: Settings, device: torch.device, dtype: torch.dtype
) -> tuple[Limits, int]:
    """The engine's limits, and a context length with which any one sequence fits in the pool."""
    wanted = settings.context_length or native_context
    if wanted > native_context:
        raise SetupError(f"A context length of {wanted} is more than the model's {native_context} tokens.")
    on_cpu = device.type == "cpu"
    block_bytes = shape.numbers_per_token * dtype.itemsize * Limits.block_tokens
    context_blocks = -(-wanted // Limits.block_tokens)
    room = (settings.kv_cache_mb or 0) * MIB or hardware.pool_bytes(device, context_blocks * block_bytes)
    limits = Limits(
        blocks=min(room // block_bytes, context_blocks * settings.max_running),
        step_tokens=settings.step_tokens or (_CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS),
        max_running=settings.max_running,
    )
    if limits.tokens < (settings.context_length or 1):
        raise SetupError(
            f"{room // MIB} MB of KV cache holds {limits.tokens} tokens, which is too few. "
            "Free some memory, raise --kv-cache-mb or lower --context-length."
        )
    if on_cpu and not settings.kv_cache_mb:  # a CPU's pool takes memory only as it is touched
        limits = replace(limits, spare_blocks=_CPU_SPARE_BYTES // block_bytes)
    return limits, min(wanted, limits.tokens)
