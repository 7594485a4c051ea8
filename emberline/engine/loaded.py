"""A model as the rest of the core sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from emberline.engine.runner import Runner
from emberline.engine.scheduler import Limits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ReadImages = Callable[[dict[str, Any], list[str]], tuple[list[int], Mapping[str, Any]]]
"""From a chat template's arguments and data URLs to a prompt's tokens and the model's other inputs."""


@dataclass(frozen=True)
class Embedding:
    size: int
    is_normalized: bool
    prefix: str = ""  # the model's default prompt


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    limits: Limits
    tokenizer: "PreTrainedTokenizerBase"
    context_length: int
    vocabulary_size: int
    end_tokens: frozenset[int] = frozenset()
    defaults: Mapping[str, float] = field(
        default_factory=dict
    )  # fields of `Sampling`, as the model likes them
    read_images: ReadImages | None = None
    embedding: Embedding | None = None  # set for a model that embeds, and does not generate
