"""The server of `benchmarks.host`. All is real but the logits, which are on torch's meta device.

That device computes nothing, and its calls cost the host more than a GPU's do.
"""

import sys
import time
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from batch.storage import Storage
from benchmarks.host import SEQUENCES
from emberline.backends.builtin.backend import BuiltinBackend
from emberline.engine.limits import Limits
from emberline.engine.runner import LoadedModel
from emberline.model.packed.step import Step
from emberline.model.torch.gpu.plan import pack
from emberline.model.torch.runner import TorchRunner
from emberline.service import Service
from emberline.settings import Settings
from handler.http.server import Server, listen

_VOCABULARY, _CONTEXT = 151_936, 2048  # Qwen's vocabulary
_LIMITS = Limits(SEQUENCES * _CONTEXT // Limits.block_tokens, step_tokens=4096, max_running=SEQUENCES)
_read = torch.Tensor.tolist


def _network(step: Step) -> torch.Tensor:
    pack(step, Limits.block_tokens, 0, _LIMITS.blocks)
    if len(step.chunks) < SEQUENCES:
        time.sleep(0.05)  # so that the first requests do not end before the last arrive
    return torch.empty(len(step.wanted_rows), _VOCABULARY, dtype=torch.bfloat16, device="meta")


def _serve(settings: Settings) -> None:
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def read(report: torch.Tensor) -> Any:
        return _read(torch.randint(len(tokenizer), report.shape).float() if report.is_meta else report)

    model = LoadedModel(TorchRunner(_network), _LIMITS, tokenizer, _CONTEXT, _VOCABULARY)
    service = Service(settings, BuiltinBackend(settings, lambda _: model))
    with listen(settings) as listener, patch.object(torch.Tensor, "tolist", read):
        Server(service, Storage.open(settings), with_worker=False).run([listener])


if __name__ == "__main__":
    _, model, port, store = sys.argv
    _serve(Settings(model=model, port=int(port), store=store, max_running=SEQUENCES))
