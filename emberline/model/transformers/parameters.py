"""Lets transformers' modules hold quantised matrices in the place of their parameters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from emberline.model import cpu
from emberline.model.torch import hardware, quantised
from emberline.model.torch.native import native_product
from emberline.model.torch.quantised import Matrix, Quantised
from emberline.settings import Settings

Product = Callable[[torch.Tensor, Matrix, torch.Tensor | None], torch.Tensor]
Expert = tuple[Matrix, ...]  # has the outputs of each matrix in turn, as when gate and up are stored apart

_product: ContextVar[Product] = ContextVar("product", default=quantised.product)

_DESCRIBING = {"dim", "element_size", "is_contiguous", "is_floating_point", "numel", "size", "__len__"}
_TRANSPOSES = {torch.Tensor.T.__get__, torch.Tensor.mT.__get__}  # type: ignore[attr-defined]


@contextmanager
def multiplying_by(product: Product) -> Iterator[None]:
    """A model has no product of its own, because a GPU's kernels are checked on the same modules."""
    token = _product.set(product)
    try:
        yield
    finally:
        _product.reset(token)


def use_cpu_kernels(model: Any, settings: Settings) -> None:
    """For the quantised matrices of a model that is not hooked."""
    is_quantised = any(isinstance(each, _Packed) for each in model.parameters())
    if is_quantised and cpu.serves(settings, hardware.processor(model.device, model.dtype)):
        product = partial(native_product, exact=cpu.is_exact(settings))
        model.forward = multiplying_by(product)(model.forward)


class _Packed(torch.nn.Parameter):
    """Has the shape, dtype and device of the tensor that it stands for, but not its memory.

    An operation that is not known here gets an unpacked copy, so any module that reads it is still right.
    """

    label: str

    @classmethod
    def _like(cls, label: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        made = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.label = label
        return made

    def unpacked(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0]
        if name in _DESCRIBING or (name == "__get__" and function not in _TRANSPOSES):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(args[0], _Packed) and _writes(name):
            raise ValueError(f"its code changes {args[0].label} in place, so that cannot be quantised.")
        args, kwargs = tree_map_only(_Packed, lambda each: each.unpacked(), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise ValueError(f"its code needs {function}, which cannot read a quantised matrix.")


def _writes(name: str) -> bool:
    return name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


class QuantisedWeight(_Packed):
    """The weight of a linear layer or an embedding, or of both if they are tied."""

    matrix: Quantised

    @classmethod
    def holding(cls, label: str, matrix: Quantised, dtype: torch.dtype) -> Self:
        made = cls._like(label, matrix.shape, dtype, matrix.codes.device)
        made.matrix = matrix
        return made

    def unpacked(self) -> torch.Tensor:
        return unpack(self.matrix, self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and len(args) > 1 and isinstance(args[1], cls):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return _product.get()(args[0], args[1].matrix, bias)
        if function is functional.embedding and kwargs["max_norm"] is None:
            return quantised.look_up(args[0], args[1].matrix, args[1].dtype)
        if function is torch.equal and all(isinstance(each, cls) for each in args):  # asked of tied heads
            return _are_equal(args[0].matrix, args[1].matrix)
        return super().__torch_function__(function, types, args, kwargs)


class QuantisedExperts(_Packed):
    """One projection of all of a layer's experts."""

    experts: list[Expert]
    is_transposed: bool  # the module's own tensor is `[experts, inputs, outputs]`

    @classmethod
    def holding(
        cls, label: str, experts: list[Expert], shape: torch.Size, dtype: torch.dtype, is_transposed: bool
    ) -> Self:
        first = experts[0][0]
        device = first.codes.device if isinstance(first, Quantised) else first.device
        made = cls._like(label, shape, dtype, device)
        made.experts, made.is_transposed = experts, is_transposed
        return made

    def unpacked(self) -> torch.Tensor:
        whole = torch.stack([torch.cat([unpack(each, self.dtype) for each in own]) for own in self.experts])
        return whole.mT if self.is_transposed else whole


def unpack(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(matrix, torch.Tensor):
        return matrix.to(dtype)
    return torch.cat([matrix.rows(each).to(dtype) for each in _pieces(matrix)])


def _are_equal(one: Quantised, other: Quantised) -> bool:
    return one.shape == other.shape and all(one.rows(each).equal(other.rows(each)) for each in _pieces(one))


def _pieces(matrix: Quantised) -> tuple[torch.Tensor, ...]:
    """Unpacking takes several float32 copies of what it works on."""
    return torch.split(torch.arange(matrix.outputs, device=matrix.codes.device), 1024)


def run_experts(
    module: Any, hidden_states: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """Replaces the `forward` of transformers' experts. `chosen` and `shares` are `[rows, experts a row]`.

    It waits for the device to learn which experts were chosen, so a CUDA graph cannot record it.
    """
    experts, places = chosen.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))
    by_expert = list(zip(used, counts, strict=True))
    inner = hidden_states[places // chosen.shape[1]]
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", inner, by_expert))
    else:
        inner = module.act_fn(_project(module, "up_proj", inner, by_expert))
    output = _project(module, "down_proj", inner, by_expert)
    if module.has_post_expert_norm:
        output = module._apply_post_expert_norm(output, experts)
    # Back in the order of each row's own choices, so that its sum does not depend on the other rows.
    output = torch.empty_like(output).index_copy_(0, places, output).view(*chosen.shape, -1)
    return (output * shares[..., None]).sum(1).to(hidden_states.dtype)


def _project(module: Any, name: str, input: torch.Tensor, by_expert: list[tuple[int, int]]) -> torch.Tensor:
    weight, product, outputs = getattr(module, name), _product.get(), []
    for (expert, _), rows in zip(by_expert, input.split([count for _, count in by_expert]), strict=True):
        if isinstance(weight, QuantisedExperts):
            output = torch.cat([product(rows, each, None) for each in weight.experts[expert]], dim=1)
        else:
            output = rows @ (weight[expert] if module.is_transposed else weight[expert].T)
        outputs.append(output + getattr(module, f"{name}_bias")[expert] if module.has_bias else output)
    return torch.cat(outputs)
