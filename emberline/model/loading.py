"""From settings to a model that is ready to run."""

import logging

from safetensors import SafetensorError

from emberline.engine.loaded import LoadedModel
from emberline.model import hub
from emberline.model.lean import load_lean
from emberline.model.spec import checks, files
from emberline.model.torch import hardware
from emberline.settings import Settings

log = logging.getLogger(__name__)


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
    if folder := hub.fetch(source, hub.SMALL_FILES):
        checks.check_kind(settings.model, folder)
    if settings.tuned and not settings.device_map and (model := load_lean(source, settings, device)):
        return model
    from emberline.model.transformers.loading import (
        load_pretrained,  # seconds of imports, which a lean model is spared
    )

    return load_pretrained(source, settings, device)


def _reason(error: Exception) -> str:
    text = " ".join(str(error).split())
    if "trust_remote_code" in text:
        return "it brings code of its own. If you trust that code, pass --trust-remote-code."
    if "gated repo" in text:
        return "it is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
    if "not a valid model identifier" in text or "Repository Not Found" in text:
        return "it is no folder, and the hub has no model of that name. A private one needs HF_TOKEN."
    return text[:500]
