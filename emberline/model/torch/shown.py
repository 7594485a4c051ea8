"""A step's images, as a network in torch takes them."""

from typing import NamedTuple

import torch

from emberline.model.packed.step import Step


class Shown(NamedTuple):
    """The rows of a step that stand for images, and what replaces their embeddings."""

    rows: torch.Tensor
    features: torch.Tensor

    def put_into(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings.index_copy(-2, self.rows.to(embeddings.device), self.features.to(embeddings))


def shown_in(step: Step) -> Shown | None:
    rows, features = step.shown()
    return Shown(torch.tensor(rows), torch.cat(features)) if rows else None
