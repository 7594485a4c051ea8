"""Image-text models: their processor, and a runner for each kind of request."""

import json
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoProcessor, ProcessorMixin

from emberline.engine.runner import Chunk, Runner
from emberline.engine.sequence import Draw, Sequence
from emberline.model.pretrained.images import read_images
from emberline.protocol.request import unsupported
from emberline.settings import Settings

_LOW_DETAIL = (512, 512)


class ImageReader:
    """The processor is loaded by the first image, since text needs only the tokenizer."""

    def __init__(self, source: str | Path, tokenizer: Any, settings: Settings) -> None:
        self._source = source
        self._trust = settings.trust_remote_code
        self._busy = threading.Lock()  # also bounds the memory that decoded images take
        self._markers = [_json(token)[1:-1] for token in tokenizer.get_added_vocab() if not token.isspace()]
        if not tokenizer.chat_template:  # older checkpoints give it to the processor alone
            tokenizer.chat_template = ProcessorMixin.get_processor_dict(source)[0].get("chat_template")

    def __call__(self, arguments: dict[str, Any], urls: list[str]) -> tuple[list[int], Mapping[str, Any]]:
        with self._busy:
            images = iter(read_images(urls))
            conversation = [
                turn | {"content": _parts(turn["content"], images)} for turn in arguments["conversation"]
            ]
            inputs = self._process(arguments | {"conversation": conversation}, self._marker_in(arguments))
        inputs.pop("attention_mask", None)
        return inputs.pop("input_ids")[0].tolist(), dict(inputs)

    def _marker_in(self, arguments: dict[str, Any]) -> str | None:
        given = _json(arguments | {"chat_template": None})
        return next((marker for marker in self._markers if marker in given), None)

    def _process(self, arguments: dict[str, Any], marker: str | None) -> Any:
        """Some processors, such as SmolVLM's, fail when asked to sanitize, so they are asked only at need."""
        options = {"sanitize_control_tokens": bool(marker), "return_dict": True, "return_tensors": "pt"}
        try:
            return self._processor.apply_chat_template(**arguments | options)
        except (ValueError, NotImplementedError) as error:
            if marker is None:
                raise
            why = f"spells the token {marker}, which this model cannot keep as text beside an image"
            raise unsupported("messages", why) from error

    @cached_property
    def _processor(self) -> Any:
        try:
            return AutoProcessor.from_pretrained(self._source, trust_remote_code=self._trust)
        except (ImportError, OSError, ValueError) as error:
            cause = "it needs torchvision" if "torchvision" in str(error).lower() else str(error)[:200]
            raise unsupported(
                "messages", f"holds an image, but the image processor cannot load: {cause}"
            ) from error


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _parts(content: Any, images: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [_shown(next(images), part["detail"]) if part["type"] == "image" else part for part in content]


def _shown(image: Image.Image, detail: str | None) -> dict[str, Any]:
    if detail == "low":
        image.thumbnail(_LOW_DETAIL)
    return {"type": "image", "image": image}


class SplitRunner:
    shares_prefixes = True  # of text: the scheduler shares nothing of a sequence with images

    def __init__(self, text: Runner, images: Runner) -> None:
        self.text, self._images = text, images

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        draws = {}
        for runner in (self.text, self._images):
            if own := [chunk for chunk in chunks if self._runner(chunk.sequence) is runner]:
                draws[runner] = iter(runner.run(own))
        return [next(draws[self._runner(chunk.sequence)]) for chunk in chunks if chunk.catches_up]

    def forget(self, sequence: Sequence) -> None:
        self._runner(sequence).forget(sequence)

    def _runner(self, sequence: Sequence) -> Runner:
        return self.text if sequence.images is None else self._images
