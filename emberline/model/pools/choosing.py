"""The fastest pool that needs no Triton."""

import torch

from emberline.engine.scheduler import Limits
from emberline.model import native
from emberline.model.native.pool import NativePool
from emberline.model.pools import KvShape, Pool
from emberline.model.pools.plain import PlainPool
from emberline.settings import Settings


def new_pool(
    shape: KvShape, limits: Limits, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Pool:
    if native.serves(settings, device, dtype):
        return NativePool(shape, limits)
    return PlainPool(shape, limits, device, dtype)
