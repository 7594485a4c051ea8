"""The packed runner, for a network in torch."""

from typing import Protocol

import torch

from emberline.engine.sequence import Chunk, Draw, Sequence
from emberline.model.packed.runner import PackedRunner
from emberline.model.packed.step import Step
from emberline.model.sampling.device import Array, Device
from emberline.model.torch.hardware import naming_out_of_memory
from emberline.model.torch.pools import Caches
from emberline.model.torch.sampling import for_sampling


class Decoder(Protocol):
    """A network in torch. Its `forward` sees only tensors, so a CUDA graph can record it."""

    def __call__(self, step: Step) -> torch.Tensor: ...

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, wanted_rows: torch.Tensor, caches: Caches
    ) -> torch.Tensor: ...


class TorchRunner(PackedRunner):
    @naming_out_of_memory()
    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Draw]:
        return super().run(chunks)

    @torch.inference_mode()
    def sample_again(self, sequences: list[Sequence]) -> list[Draw]:
        return super().sample_again(sequences)

    def _forward(self, step: Step) -> tuple[Array, Device]:
        return for_sampling(self.network(step))
