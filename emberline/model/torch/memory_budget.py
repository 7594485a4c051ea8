"""Checks that the weights fit in memory, and sizes the KV pool and the engine's limits from what is left."""

from dataclasses import dataclass, replace

import torch

from emberline.engine.scheduler import Limits
from emberline.model.spec.kv_cache import KvShape
from emberline.model.torch import hardware
from emberline.model.torch.gpu.graphs import graph_sizes
from emberline.model.torch.hardware import MIB
from emberline.model.torch.sampling import GPU_ROWS_AT_ONCE
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 192, 4096  # a live call waits for up to two steps
_CPU_SPARE_BYTES = 96 * MIB
_GPU_RUNNING = 256
_GPU_OVERHEAD = 768 * MIB  # kernels, cuBLAS, the CUDA graphs, and fragmentation
_SAMPLER_COPIES = 12  # float32 copies of its rows that the sampler holds while it sorts them


@dataclass(frozen=True)
class LayerSizes:
    """The dimensions that decide how much working memory a step needs."""

    hidden: int
    inner: int
    vocabulary: int

    def working_bytes(self, step_tokens: int, running: int, dtype: torch.dtype) -> int:
        activations = step_tokens * (8 * self.hidden + 4 * self.inner) * dtype.itemsize
        logits = (running + sum(graph_sizes(running))) * self.vocabulary * dtype.itemsize
        sampler = min(running, GPU_ROWS_AT_ONCE) * self.vocabulary * 4 * _SAMPLER_COPIES
        return activations + logits + sampler + _GPU_OVERHEAD


def check_weights_fit(needed: int, settings: Settings, device: torch.device) -> None:
    """Checks before loading, because running out of host memory kills the process without an error."""
    if needed > (free := hardware.free_bytes(device)):
        raise SetupError(
            f"The model {settings.model!r} needs {needed // MIB} MB, and {device} has {free // MIB} MB free. "
            "Use a smaller model, or provide more memory."
        )


def size_kv_pool(
    shape: KvShape,
    widths: LayerSizes,
    native_context: int,
    settings: Settings,
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Limits, int]:
    """Returns the engine's limits, and a context length at which any one sequence fits in the pool."""
    wanted = settings.context_length or native_context
    if wanted > native_context:
        raise SetupError(
            f"A context length of {wanted} is more than the model's {native_context} tokens. "
            "Lower --context-length."
        )
    on_cpu = device.type == "cpu"
    block_bytes = shape.numbers_per_token * dtype.itemsize * Limits.block_tokens
    context_blocks = -(-wanted // Limits.block_tokens)
    step_tokens = settings.step_tokens or (_CPU_STEP_TOKENS if on_cpu else _GPU_STEP_TOKENS)
    running = settings.max_running if on_cpu or "max_running" in settings.model_fields_set else _GPU_RUNNING
    room = (settings.kv_cache_mb or 0) * MIB or hardware.pool_bytes(
        device, context_blocks * block_bytes, widths.working_bytes(step_tokens, running, dtype)
    )
    limits = Limits(min(room // block_bytes, context_blocks * running), step_tokens, running)
    if limits.tokens < (settings.context_length or 1):
        raise SetupError(
            f"{room // MIB} MB of KV cache holds {limits.tokens} tokens, which is too few. "
            "Free some memory, raise --kv-cache-mb or lower --context-length."
        )
    if on_cpu and not settings.kv_cache_mb:  # a CPU's pool takes memory only as it is touched
        limits = replace(limits, spare_blocks=_CPU_SPARE_BYTES // block_bytes)
    return limits, min(wanted, limits.tokens)
