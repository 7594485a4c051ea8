"""A model's own files, where transformers would go by its own idea of them."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend
from transformers.utils.hub import cached_file


def read_json(source: str | Path, name: str) -> Any:
    path = _find(source, name)
    return json.loads(Path(path).read_text()) if path else None


def follow_tokenizer_json(tokenizer: Any, source: str | Path) -> None:
    """transformers' classes keep only its vocabulary, and split text as the first of their family did.

    The class stays, since it may be all that names the special tokens. A model's own code is left alone.
    """
    is_stock = type(tokenizer).__module__.startswith("transformers.")
    if is_stock and isinstance(tokenizer, TokenizersBackend) and (path := _find(source, "tokenizer.json")):
        saved = Tokenizer.from_file(path)
        for stage in ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder"):
            setattr(tokenizer.backend_tokenizer, stage, getattr(saved, stage))


def _find(source: str | Path, name: str) -> str | None:
    return cached_file(
        source,
        name,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
