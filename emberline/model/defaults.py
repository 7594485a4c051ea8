"""What a model's generation_config.json asks for."""

from collections.abc import Mapping
from typing import Any

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "typical_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
)


def sampling(config: Mapping[str, Any]) -> dict[str, float]:
    stated = {name: config[name] for name in _SAMPLING if config.get(name) is not None}
    return stated | {"temperature": 0} if config.get("do_sample") is False else stated


def end_tokens(config: Mapping[str, Any], of_tokenizer: int | None) -> frozenset[int]:
    stated = config.get("eos_token_id")
    ids = [*stated, of_tokenizer] if isinstance(stated, list) else [stated, of_tokenizer]
    return frozenset(id for id in ids if id is not None)
