"""Says how a model would run and what memory it would need, from its small files and without its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from emberline.model import cpu
from emberline.model.loading import naming_load_errors
from emberline.model.spec import checks, files
from emberline.model.spec.caches import CacheCosts
from emberline.model.spec.config import LeanConfig, NotLean
from emberline.model.spec.quantisation import (
    MODELOPT_CONFIG,
    Rounded,
    Scheme,
    check_can_round,
    read_json,
    stated_quantisation,
)
from emberline.model.spec.size import stored_itemsize
from emberline.model.spec.weight_bytes import WeightBytes, when_published, when_rounded
from emberline.model.torch import hardware
from emberline.model.transformers import checkpoint, loading
from emberline.settings import Settings


@dataclass(frozen=True)
class Forecast:
    folder: Path  # holds at least the model's JSON files and templates
    path: str  # lean, hooked, stock or embedding
    why_stock: str | None
    weight_bytes: int
    quantised_as: str | None  # a quantisation that we hold ourselves, and that `weight_bytes` counts
    packed_as: str | None  # one that is left to transformers. `weight_bytes` is then the unquantised size.
    costs: CacheCosts
    context_length: int


def forecast(settings: Settings) -> Forecast:
    with naming_load_errors(settings):
        return _forecast(settings)


def _forecast(settings: Settings) -> Forecast:
    folder, device = files.describe(settings), hardware.choose_device(settings.device)
    checks.check_kind(settings.model, folder)
    dtype = hardware.choose_dtype(settings.dtype, device)
    on = hardware.processor(device, dtype)
    outline = loading.outline(folder, settings, dtype)
    architecture, is_mapped = checkpoint.describe(outline.config), False
    why_stock, caches = loading.why_stock(outline, architecture, settings), architecture.caches
    path = "stock" if why_stock else "hooked"
    if (folder / "modules.json").exists():
        path, why_stock = "embedding", None
    elif settings.tuned and not settings.device_map and (lean := _lean(folder)):
        path, caches, is_mapped = "lean", lean.caches, cpu.serves(settings, on)
    quantised_as, weights = _weights(folder, outline, settings)
    return Forecast(
        folder=folder,
        path=path,
        why_stock=why_stock,
        weight_bytes=weights.held(None if is_mapped else dtype.itemsize),
        quantised_as=quantised_as,
        packed_as=None if Scheme.read(folder) else checkpoint.quantisation(outline.config),
        costs=caches.costs(dtype.itemsize, None if why_stock else cpu.kv_itemsize(settings, on)),
        context_length=settings.context_length or architecture.context_length,
    )


def _weights(folder: Path, outline: Any, settings: Settings) -> tuple[str | None, WeightBytes]:
    config, modelopt = read_json(folder / files.CONFIG), read_json(folder / MODELOPT_CONFIG)
    check_can_round(config, modelopt, settings.quantize)
    itemsize, scheme = stored_itemsize(config), Scheme.parse(config, modelopt)
    tensors = {
        name: files.TensorInfo(tuple(each.shape), itemsize) for name, each in outline.named_parameters()
    }
    if settings.device_map and not (folder / "modules.json").exists():
        if settings.quantize:
            raise ValueError("--quantize does not work with --device-map. Leave one of them out.")
        return None, WeightBytes(0, tensors)  # across devices, they are unpacked
    if scheme and not scheme.is_baked:
        return str(scheme), when_published(config, tensors, scheme, stated_quantisation(config, modelopt))
    if kind := cast(Rounded, scheme.kind) if scheme else settings.quantize:
        return kind, when_rounded(config, tensors, kind)
    return None, WeightBytes(0, tensors)


def _lean(folder: Path) -> LeanConfig | None:
    """A config that comes with no tokenizer at all is judged as if it had the usual one."""
    names = {path.name for path in folder.glob("tokenizer*")} or {"tokenizer.json"}
    try:
        return LeanConfig.parse((folder / files.CONFIG).read_bytes(), names)
    except NotLean:
        return None
