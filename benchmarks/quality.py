"""Measures how far rounding moves a model's predictions: the mean KL divergence from float32, on a text."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from emberline.engine.runner import LoadedModel
from emberline.engine.sequence import Chunk, Sampling, Sequence
from emberline.model.loading import load_model
from emberline.model.packed.step import Step
from emberline.settings import Settings

_PIECE = 512  # llama-perplexity also cuts a text into such pieces, and scores the second half of each
_WAYS: dict[str, dict[str, Any]] = {"16-bit": {}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}


def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    pieces: Annotated[int, typer.Option(min=1, help=f"Of {_PIECE} tokens each.")] = 8,
    way: Annotated[list[str] | None, typer.Option(help=f"Only these of {', '.join(_WAYS)}.")] = None,
) -> None:
    exact = load_model(Settings(model=model, device="cpu", dtype="float32"))
    tokens = exact.tokenizer.encode(text.read_text(encoding="utf-8"), verbose=False)
    if len(tokens) < pieces * _PIECE:
        raise typer.BadParameter(f"{text} has {len(tokens)} tokens, too few for {pieces} pieces")
    parts = [tokens[at * _PIECE :][:_PIECE] for at in range(pieces)]
    expected = _logprobs(exact, parts)
    for name in way or _WAYS:
        found = _logprobs(load_model(Settings(model=model, device="cpu", **_WAYS[name])), parts)
        divergences = (expected.exp() * (expected - found)).sum(1)
        agreed = (found.argmax(1) == expected.argmax(1)).float().mean()
        print(f"{name}: mean KL {divergences.mean():.5f}, the same likeliest token {agreed:.1%}", flush=True)


@torch.inference_mode()
def _logprobs(model: LoadedModel, parts: list[list[int]]) -> torch.Tensor:
    runner: Any = model.runner
    logits = []
    for tokens in parts:
        sequence = Sequence(tokens, Sampling(max_tokens=1))
        sequence.blocks = list(range(_PIECE // model.limits.block_tokens))
        step = Step([Chunk(sequence, 0, _PIECE)])
        step.wanted_rows = list(range(_PIECE // 2, _PIECE - 1))
        logits.append(torch.as_tensor(runner.network(step)))
    return torch.cat(logits).log_softmax(1)


if __name__ == "__main__":
    typer.run(main)
