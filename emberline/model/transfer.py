"""Small lists, from the host to the device."""

from typing import Any

import torch


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    # A copy from memory that is not pinned would wait for all the work queued on a GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
