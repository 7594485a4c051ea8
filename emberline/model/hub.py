"""A model's files on this machine, be it a folder or on the hub."""

from functools import cache
from pathlib import Path

SMALL_FILES = ("*.json", "*.jinja")


@cache
def fetch(source: str | Path, patterns: tuple[str, ...]) -> Path | None:
    """None if the hub cannot list them: transformers will say why, or find them in its cache."""
    if isinstance(source, Path):
        return source
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except (OSError, ValueError):
        return None
