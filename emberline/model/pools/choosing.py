"""The fastest pool that needs no Triton."""

import torch

from emberline.engine.scheduler import Limits
from emberline.model import cpu
from emberline.model.cpu.runner import NativePool
from emberline.model.pools import KvShape, Pool
from emberline.model.pools.plain import PlainPool
from emberline.settings import Settings


def new_pool(
    shape: KvShape, limits: Limits, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Pool:
    if cpu.serves(settings, device, dtype):
        return NativePool(shape, limits)
    return PlainPool(shape, limits, device, dtype)
