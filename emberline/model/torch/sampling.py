"""torch's side of the sampler's operations, for logits that are on a GPU."""

from typing import Any

import torch
from numpy.typing import NDArray

from emberline.model.sampling.device import HOST, Array, Device
from emberline.model.spec.memory_budget import GPU_SAMPLER_ROWS
from emberline.model.torch.hardware import to_device


class TorchDevice(Device):
    xp = torch
    rows_at_once = GPU_SAMPLER_ROWS

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def put(self, values: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return to_device(tensor, self._device, tensor.dtype)

    def top(self, scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        values, columns = scores.topk(count) if count < scores.shape[1] else scores.sort(descending=True)
        return values, columns

    def take(self, values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return values.gather(1, columns)

    def log_softmax(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.log_softmax(-1)

    def bits(self, packed: torch.Tensor) -> torch.Tensor:
        return (packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1).bool()


def for_sampling(logits: torch.Tensor) -> tuple[Array, Device]:
    """On a CPU NumPy does the work, since its calls cost less and its argmax is vectorised."""
    return (logits.float().numpy(), HOST) if logits.is_cpu else (logits, TorchDevice(logits.device))
