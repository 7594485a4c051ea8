"""The server of `benchmarks.host`. All is real but the logits, which are on torch's meta device."""

import sys
import time
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from batch.storage import Storage
from benchmarks.host import SEQUENCES
from emberline.backends.builtin.backend import BuiltinBackend
from emberline.engine.limits import Limits
from emberline.engine.runner import LoadedModel
from emberline.model.packed.step import Step
from emberline.model.torch.gpu.plan import pack
from emberline.model.torch.runner import TorchRunner
from emberline.packages import importing
from emberline.service import Service
from emberline.settings import Settings
from handler.http.server import Server, listen

_VOCABULARY, _CONTEXT = 151_936, 2048  # Qwen's vocabulary
_BLOCKS = SEQUENCES * _CONTEXT // Limits.block_tokens
_LIMITS = Limits(_BLOCKS, step_tokens=4096, max_running=SEQUENCES, free_rows=32, overlaps=True)
_read = torch.Tensor.tolist


class _RememberingShapes(TorchDispatchMode):
    """The meta device works out each result's shape in Python, which takes far longer than a launch does."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        first = arguments[0] if arguments else None
        if operation.is_view or not getattr(first[0] if isinstance(first, list) else first, "is_meta", False):
            return operation(*arguments, **options or {})
        if (key := (operation, _outline(arguments), str(options))) not in self._results:
            self._results[key] = operation(*arguments, **options or {})
        return self._results[key]


def _outline(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if not isinstance(value, torch.Tensor):
        return value
    # The penalties' indices grow a little at every step, and nothing reads their length.
    return len(value).bit_length() if value.ndim == 1 and len(value) > SEQUENCES else value.shape, value.dtype


def _network(step: Step) -> torch.Tensor:
    pack(step, Limits.block_tokens, 0, _BLOCKS)
    if len(step.chunks) < SEQUENCES:
        time.sleep(0.05)  # so that the first requests do not end before the last arrive
    return torch.empty(len(step.wanted_rows), _VOCABULARY, dtype=torch.bfloat16, device="meta")


def _serve(settings: Settings) -> None:
    tokenizer = AutoTokenizer.from_pretrained(settings.model)

    def read(report: torch.Tensor) -> Any:
        return _read(torch.randint(len(tokenizer), report.shape).float() if report.is_meta else report)

    def load(_: Settings) -> LoadedModel:
        _RememberingShapes().__enter__()  # for the rest of the engine's thread
        with importing():  # it sets up the garbage collector, as in a real load
            return LoadedModel(TorchRunner(_network), _LIMITS, tokenizer, _CONTEXT, _VOCABULARY)

    service = Service(settings, BuiltinBackend(settings, load))
    with listen(settings) as listener, patch.object(torch.Tensor, "tolist", read):
        Server(service, Storage.open(settings), with_worker=False).run([listener])


if __name__ == "__main__":
    _, model, port, store = sys.argv
    _serve(Settings(model=model, port=int(port), store=store, max_running=SEQUENCES))
