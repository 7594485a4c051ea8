"""Loads the model that the settings name: with our own lean decoder if possible, else with transformers."""

import json
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TokenizersBackend

from emberline.engine.runner import LoadedModel
from emberline.model import cpu
from emberline.model.cpu.runner import NativeDecoder, NativePool, new_pool
from emberline.model.spec import checks, files
from emberline.model.spec.config import LeanConfig, NotLean, end_tokens, sampling_defaults
from emberline.model.torch import gpu, hardware, memory_budget
from emberline.model.torch.decoder import LeanDecoder
from emberline.model.torch.runner import Network, PackedRunner
from emberline.model.torch.step import Pool
from emberline.model.torch.weights import Checkpoint, Weights
from emberline.settings import Settings

log = logging.getLogger(__name__)

_WEIGHTS = ("model*.safetensors",)


def load_model(settings: Settings) -> LoadedModel:
    hardware.set_threads()
    try:
        model = _load(settings)
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise checks.unloadable(settings.model, _reason(error)) from error
    path = type(getattr(model.runner, "network", model.runner)).__name__
    log.info("Loaded %s for the %s, with a context of %d tokens", settings.model, path, model.context_length)
    return model


def _load(settings: Settings) -> LoadedModel:
    source, device = files.locate(settings), hardware.choose_device(settings.device)
    if folder := files.fetch(source, files.SMALL_FILES):
        checks.check_kind(settings.model, folder)
    if settings.tuned and not settings.device_map and (model := load_lean(source, settings, device)):
        return model
    # Imported late because it takes seconds, and a lean model does not need it.
    from emberline.model.transformers.loading import load_pretrained

    return load_pretrained(source, settings, device)


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it needs to run its own Python code. If you trust that code, pass --trust-remote-code."
    if "gated repo" in text:
        return "it is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
    if "not a valid model identifier" in text or "Repository Not Found" in text:
        return (
            "it is not a local folder, and the hub has no model of that name. "
            "Check the spelling, or set HF_TOKEN if the model is private."
        )
    return text[:500]


def load_lean(source: str | Path, settings: Settings, device: torch.device) -> LoadedModel | None:
    """Returns None unless the lean decoder understands every config key and tensor of the model."""
    try:
        folder = _fetch(source, files.SMALL_FILES)
        config = LeanConfig.read(folder)
        checkpoint = Checkpoint(_fetch(source, _WEIGHTS), config)
    except NotLean as reason:
        log.info("Leaving the model to transformers: %s", reason)
        return None
    dtype = hardware.choose_dtype(settings.dtype, device)
    on_gpu = gpu.serves(settings, device)
    in_place = not on_gpu and cpu.serves(settings, device, dtype)
    memory_budget.check_weights_fit(checkpoint.bytes_in(None if in_place else dtype), settings, device)
    weights = checkpoint.mapped() if in_place else checkpoint.copied(device, dtype)
    widths = memory_budget.LayerSizes(config.hidden_size, config.intermediate_size, config.vocab_size)
    limits, context_length = memory_budget.size_kv_pool(
        config.kv_shape, widths, config.max_position_embeddings, settings, device, dtype
    )
    network: Network
    if on_gpu:
        placement = gpu.Placement(config.kv_shape, limits, context_length, device, dtype)
        network = gpu.checked_network(
            partial(_fused, config, weights), partial(LeanDecoder, config, weights), placement
        )
    elif in_place:
        network = NativeDecoder(config, weights, NativePool(config.kv_shape, limits))
    else:
        network = LeanDecoder(config, weights, new_pool(config.kv_shape, limits, settings, device, dtype))
    tokenizer: Any = TokenizersBackend.from_pretrained(folder)
    generation = _generation_config(folder)
    return LoadedModel(
        runner=PackedRunner(network),
        limits=limits,
        tokenizer=tokenizer,
        context_length=context_length,
        vocabulary_size=config.vocab_size,
        end_tokens=end_tokens(generation, tokenizer.eos_token_id),
        defaults=sampling_defaults(generation),
    )


def _fused(config: LeanConfig, weights: Weights, pool: Pool) -> LeanDecoder:
    from emberline.model.torch.gpu.decoder import FusedDecoder  # imports Triton

    return FusedDecoder(config, weights, pool)


def _fetch(source: str | Path, patterns: tuple[str, ...]) -> Path:
    if not (folder := files.fetch(source, patterns)):
        raise NotLean("its files cannot be listed")
    return folder


def _generation_config(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        return dict(json.loads((folder / "generation_config.json").read_bytes()))
    return dict(json.loads((folder / "config.json").read_bytes()))
