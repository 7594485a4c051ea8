"""Builds checkpoints with random weights, so that the GPU benchmark needs no download."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from emberline.model.spec.config import LeanConfig
from emberline.model.spec.tensors import expected_shapes

Config = dict[str, Any]

# The shapes of Qwen3 0.6B and 8B.
SMALL: Config = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}
LARGE = SMALL | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
TINY = LARGE | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
_TENSORS_A_FILE = 64


def numbered_tokenizer(size: int) -> TokenizersBackend:
    tokenizer = Tokenizer(models.WordLevel({str(id): id for id in range(size)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=tokenizer)


def shapes_of(config: Config) -> dict[str, tuple[int, ...]]:
    known = LeanConfig.model_validate({name: config[name] for name in SMALL})
    return expected_shapes(known, has_head=not known.tie_word_embeddings)


def save_random(folder: Path, config: Config, device: torch.device) -> None:
    """Saves bfloat16 weights, one file at a time. `device` is used only to generate the random values."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    numbered_tokenizer(config["vocab_size"]).save_pretrained(folder)
    torch.manual_seed(0)
    shapes = shapes_of(config)
    files = {name: f"model-{at // _TENSORS_A_FILE}.safetensors" for at, name in enumerate(shapes)}
    for file in sorted(set(files.values())):
        tensors = {name: _random(shapes[name], device) for name in shapes if files[name] == file}
        save_file(tensors, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _random(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    is_norm = len(shape) == 1
    return torch.empty(shape, device=device).normal_(float(is_norm), 0.02).bfloat16().cpu()
