"""Loads a model through transformers and chooses its runner: embedding, hooked or stock."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils.logging import disable_progress_bar

from emberline.engine.runner import LoadedModel, Runner
from emberline.engine.scheduler import Limits
from emberline.model.cpu.runner import new_pool
from emberline.model.spec import kv_cache
from emberline.model.spec.config import end_tokens, sampling_defaults
from emberline.model.torch import gpu, hardware, memory_budget
from emberline.model.torch.runner import Network, PackedRunner
from emberline.model.transformers import checkpoint
from emberline.model.transformers.checkpoint import follow_tokenizer_json
from emberline.model.transformers.embedding import load_embedder, read_modules
from emberline.model.transformers.hooked import HookedNetwork, can_pack
from emberline.model.transformers.stock import StockRunner
from emberline.model.transformers.vision import ImageReader, SplitRunner
from emberline.settings import Settings


def load_pretrained(source: str | Path, settings: Settings, device: torch.device) -> LoadedModel:
    disable_progress_bar()
    trust, dtype = settings.trust_remote_code, hardware.choose_dtype(settings.dtype, device)
    config = AutoConfig.from_pretrained(source, trust_remote_code=trust)
    tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=trust)
    follow_tokenizer_json(tokenizer, source)
    if modules := read_modules(source):
        return load_embedder(source, config, modules, tokenizer, settings, device, dtype)
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    model = _read_weights(source, config, sees, settings, device, dtype)
    limits, context_length = memory_budget.size_kv_pool(
        kv_cache.kv_shape(config),
        _widths(config),
        kv_cache.context_length(config),
        settings,
        model.device,
        dtype,
    )
    images = ImageReader(source, tokenizer, settings) if sees else None
    generation = model.generation_config.to_dict()
    return LoadedModel(
        runner=_choose_runner(model, sees, limits, context_length, settings),
        limits=limits,
        tokenizer=tokenizer,
        context_length=context_length,
        vocabulary_size=config.get_text_config(decoder=True).vocab_size,
        end_tokens=end_tokens(generation, tokenizer.eos_token_id),
        defaults=sampling_defaults(generation),
        read_images=images,
    )


def _read_weights(
    source: str | Path, config: Any, sees: bool, settings: Settings, device: torch.device, dtype: torch.dtype
) -> Any:
    kind: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if not (settings.device_map or checkpoint.quantisation(config)):
        with torch.device("meta"):
            outline = kind.from_config(config, **options)
        memory_budget.check_weights_fit(outline.num_parameters() * dtype.itemsize, settings, device)
    # With a device map, each tensor goes from the disk straight to its device.
    device_map = settings.device_map or (None if device.type == "cpu" else device)
    return checkpoint.read_model(kind, source, config, device_map=device_map, **options)


def _widths(config: Any) -> memory_budget.LayerSizes:
    text = config.get_text_config(decoder=True)
    hidden, inner = getattr(text, "hidden_size", 4096), getattr(text, "intermediate_size", None)
    return memory_budget.LayerSizes(hidden, inner if isinstance(inner, int) else 4 * hidden, text.vocab_size)


def _choose_runner(model: Any, sees: bool, limits: Limits, context_length: int, settings: Settings) -> Runner:
    if settings.device_map or not can_pack(model):
        return StockRunner(model)
    packed = PackedRunner(_network(model, limits, context_length, settings))
    return SplitRunner(text=packed, images=StockRunner(model)) if sees else packed


def _network(model: Any, limits: Limits, context_length: int, settings: Settings) -> Network:
    kv_shape, hooked = kv_cache.kv_shape(model.config), partial(HookedNetwork, model)
    if gpu.serves(settings, model.device):
        return gpu.checked_network(
            hooked, hooked, gpu.Placement(kv_shape, limits, context_length, model.device, model.dtype)
        )
    return hooked(new_pool(kv_shape, limits, settings, model.device, model.dtype))
