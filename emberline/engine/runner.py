"""The seam between the engine and a model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from emberline.engine.scheduler import Limits
from emberline.engine.sequence import Chunk, Draw, Sequence

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ReadImages = Callable[[dict[str, Any], list[str]], tuple[list[int], Mapping[str, Any]]]
"""From a chat template's arguments and data URLs to a prompt's tokens and the model's other inputs."""


class OutOfMemory(Exception):
    """The step was too large for the memory that is left. A smaller one may fit."""


class Runner(Protocol):
    shares_prefixes: bool
    """Whether KV lies in the pool's blocks, where another sequence can read it."""

    def run(self, chunks: list[Chunk]) -> list[Draw]:
        """Compute the chunks, and draw a token for each one that catches up, in order.

        A chunk may read shared blocks that an earlier chunk of the same step writes.
        After `OutOfMemory` every sequence is forgotten, so a step may be left half done.
        """

    def forget(self, sequence: Sequence) -> None:
        """Drop whatever is held for a sequence that ended or was preempted."""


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
