"""A model as the rest of the core sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from emberline.engine.runner import Runner
from emberline.engine.scheduler import Limits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class LoadedModel:
    runner: Runner
    limits: Limits
    tokenizer: "PreTrainedTokenizerBase"
    context_length: int
    vocabulary_size: int
    end_tokens: frozenset[int]
    temperature: float | None = None  # this and the next come from generation_config.json
    top_p: float | None = None
