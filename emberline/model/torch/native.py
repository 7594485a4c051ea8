"""The C kernels for tensors: pools and a linear layer for transformers' modules, and repacked weights."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from emberline.engine.limits import Limits
from emberline.model import cpu
from emberline.model.cpu import kernels
from emberline.model.cpu.decoder import BlockArray, NativeWeights
from emberline.model.packed.step import Step
from emberline.model.spec.caches import CacheLayout, StateShape
from emberline.model.spec.config import LeanConfig
from emberline.model.spec.quantisation import Rounded
from emberline.model.torch import hardware
from emberline.model.torch.attention import Attend, AttentionConfig
from emberline.model.torch.pools import Pools, plain_pools
from emberline.model.torch.quantised import Matrix, Quantised
from emberline.model.torch.states import PlainStates, StateRows
from emberline.model.torch.weights import Checkpoint
from emberline.settings import Settings


class NativePool(BlockArray):
    def begin(self, step: Step) -> Attend:
        return partial(self._attend, self.places(step), step.foresight())

    def _attend(
        self,
        places: tuple[Any, ...],
        foresight: NDArray[np.int32],
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rules: AttentionConfig,
    ) -> torch.Tensor:
        output = torch.empty(query.shape)
        masks = _as_array(rules.sinks), foresight if rules.is_bidirectional else None
        how = (layer, rules.scale, rules.window or 0, rules.softcap or 0, *masks)
        kernels().attend(torch.get_num_threads(), places, how, *map(_as_array, (query, key, value, output)))
        return output


class NativeStates(PlainStates):
    def __init__(self, shape: StateShape, slots: int) -> None:
        super().__init__(shape, slots, torch.device("cpu"), torch.float32)

    def delta_rule(self, rows: StateRows, layer: int, *inputs: torch.Tensor) -> torch.Tensor:
        output = torch.empty(inputs[2].shape)
        kernels().delta_rule(
            torch.get_num_threads(), *_arrays((self.matrices[layer], rows.chunks, inputs, output))
        )
        return output


def new_pools(
    layout: CacheLayout, limits: Limits, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Pools:
    if cpu.serves(settings, on := hardware.processor(device, dtype)):
        return Pools(
            layout, limits, partial(NativePool, itemsize=cpu.kv_itemsize(settings, on)), NativeStates
        )
    return plain_pools(layout, limits, device, dtype)


class RepackedCheckpoint(Checkpoint):
    """As `MappedCheckpoint`, for weights that have to be rounded or repacked first."""

    def __init__(self, folder: Path, config: LeanConfig, quantize: Rounded | None) -> None:
        hardware.set_threads()
        super().__init__(folder, config, quantize)
        self.nbytes = self.bytes_in(None)

    def arrays(self) -> NativeWeights:
        held = self.mapped()
        layers = [_arrays(layer) for layer in held.layers]
        return NativeWeights(_arrays(held.embedding), layers, _arrays(held.norm), _arrays(held.head))


def _as_array(tensor: torch.Tensor | None) -> NDArray[Any] | None:
    """Copies only if it is not contiguous."""
    if tensor is None:
        return None
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _arrays(tensors: Any) -> Any:
    if isinstance(tensors, Quantised):
        parts = tensors.codes, tensors.scales, tensors.zeros, tensors.order
        return cpu.quantised(tensors.kind, tensors.outputs, tensors.group, *_arrays(parts))
    return tuple(map(_arrays, tensors)) if isinstance(tensors, tuple) else _as_array(tensors)


def native_product(
    input: torch.Tensor, weight: Matrix, bias: torch.Tensor | None = None, *, exact: bool = True
) -> torch.Tensor:
    """torch's `linear`. Unless it is `exact`, the input may be rounded to bfloat16 or to 8 bits."""
    outputs, inputs = weight.shape
    rows = input.reshape(-1, inputs)
    output = torch.empty(len(rows), outputs)
    kernels().multiply(torch.get_num_threads(), exact, *_arrays(((weight, bias), rows, output)))
    return output.view(*input.shape[:-1], outputs)


class NativeLinear(torch.nn.Linear):
    is_exact: bool

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return native_product(input, self.weight, self.bias, exact=self.is_exact)


def use_native_products(*roots: torch.nn.Module, exact: bool) -> None:
    for module in (module for root in roots for module in root.modules()):
        if type(module) is torch.nn.Linear:
            module.__class__ = NativeLinear
            module.is_exact = exact  # type: ignore[assignment]
            module.weight = torch.nn.Parameter(_narrowest(module.weight.data), requires_grad=False)


def _narrowest(weight: torch.Tensor) -> torch.Tensor:
    """Converts a float32 weight back to the 16-bit dtype that it was stored in, if that is lossless."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)
