"""From settings to a model that is ready to run."""

import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from emberline import checkpoints
from emberline.engine.loaded import LoadedModel
from emberline.engine.scheduler import Limits
from emberline.model import hardware, shape
from emberline.model.packed import PackedRunner, can_pack
from emberline.model.stock import StockRunner
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

log = logging.getLogger(__name__)


def load_model(settings: Settings) -> LoadedModel:
    device = hardware.choose_device(settings.device)
    model, tokenizer = _read_checkpoint(settings, device, hardware.choose_dtype(settings.dtype, device))
    limits, context_length = _fit_to_memory(model, settings)
    runner = PackedRunner(model, limits) if can_pack(model) else StockRunner(model)
    log.info(
        "Loaded %s on %s in %s: %s, a context of %d tokens, KV for %d",
        *(settings.model, device, model.dtype, type(runner).__name__, context_length, limits.tokens),
    )
    defaults: Any = model.generation_config
    return LoadedModel(
        runner=runner,
        limits=limits,
        tokenizer=tokenizer,
        context_length=context_length,
        vocabulary_size=model.config.get_text_config(decoder=True).vocab_size,
        end_tokens=_ids(defaults.eos_token_id) | _ids(tokenizer.eos_token_id),
        temperature=0 if defaults.do_sample is False else defaults.temperature,
        top_p=defaults.top_p,
    )


def _read_checkpoint(settings: Settings, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    source = checkpoints.locate(settings)
    trust = settings.trust_remote_code
    disable_progress_bar()
    try:
        _check_fit(AutoConfig.from_pretrained(source, trust_remote_code=trust), settings, device, dtype)
        model: Any = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=trust)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust)
    except (OSError, ValueError) as error:
        reason = " ".join(str(error).split())[:500]
        if "trust_remote_code" in str(error):
            reason = "it brings code of its own. If you trust that code, pass --trust-remote-code."
        raise SetupError(f"The model {settings.model!r} cannot be loaded: {reason}") from error
    return model.to(device).eval(), tokenizer


def _check_fit(config: Any, settings: Settings, device: torch.device, dtype: torch.dtype) -> None:
    """Beforehand, because running out of host memory is a kill and not an error."""
    if getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    needed, free = outline.num_parameters() * dtype.itemsize, hardware.free_bytes(device)
    if needed > free:
        raise SetupError(
            f"The model {settings.model!r} needs {needed // hardware.MIB} MB in {dtype}, "
            f"and {device} has {free // hardware.MIB} MB free."
        )


def _fit_to_memory(model: PreTrainedModel, settings: Settings) -> tuple[Limits, int]:
    """The engine's limits, and a context length with which any one sequence fits in the pool."""
    native = shape.context_length(model.config)
    wanted = settings.context_length or native
    if wanted > native:
        raise SetupError(f"A context length of {wanted} is more than the model's {native} tokens.")
    limits = Limits(
        blocks=0,
        step_tokens=settings.step_tokens or (512 if model.device.type == "cpu" else 4096),
        max_running=settings.max_running,
    )
    block_bytes = (
        shape.KvShape.of(model.config).numbers_per_token * model.dtype.itemsize * limits.block_tokens
    )
    context_blocks = -(-wanted // limits.block_tokens)
    room = (settings.kv_cache_mb or 0) * hardware.MIB or hardware.pool_bytes(
        model.device, context_blocks * block_bytes
    )
    limits = replace(limits, blocks=min(room // block_bytes, context_blocks * settings.max_running))
    if limits.tokens < (settings.context_length or 1):
        raise SetupError(
            f"{room // hardware.MIB} MB of KV cache holds {limits.tokens} tokens, which is too few. "
            "Free some memory, raise --kv-cache-mb or lower --context-length."
        )
    return limits, min(wanted, limits.tokens)


def _ids(ids: int | list[int] | None) -> frozenset[int]:
    return frozenset([ids] if isinstance(ids, int) else ids or ())
