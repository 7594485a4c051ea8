"""How big a model is, read from its files' listing and its config, with no weights downloaded."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from huggingface_hub import RepoFile, hf_hub_download, list_repo_tree
from pydantic import ValidationError

from emberline import aws
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

_CONFIG = "config.json"


@dataclass(frozen=True)
class ModelSize:
    file_bytes: list[int]
    bytes_per_number: int | None  # None for quantized weights, which are loaded as they are stored
    version: str  # changes when any of the files does
    config: dict[str, Any]
    file_names: set[str]

    @property
    def stored(self) -> int:
        return sum(self.file_bytes)

    def loaded(self, bytes_per_number: int) -> int:
        return self.stored * bytes_per_number // (self.bytes_per_number or bytes_per_number)

    def on_cpu(self, *, tuned: bool) -> int:
        """The lean decoder reads weights where their files are mapped. transformers loads them as float32."""
        return self.stored if tuned and self._is_lean() else self.loaded(4)

    def _is_lean(self) -> bool:
        names = self.file_names
        has_weights = names & {"model.safetensors", "model.safetensors.index.json"}
        if not has_weights or "tokenizer.json" not in names or "modules.json" in names:
            return False
        from emberline.model.spec.config import LeanConfig  # the loader's own judge, which imports torch

        try:
            LeanConfig.model_validate(self.config)
        except ValidationError:
            return False
        return True


class _File(NamedTuple):
    name: str
    size: int
    stamp: str


def measure_model(settings: Settings) -> ModelSize:
    model = settings.model
    read = _in_s3 if model.startswith("s3://") else _in_folder if settings.model_is_folder else _on_hub
    try:
        files, config_text = read(model)
        config = json.loads(config_text)
    except (OSError, ValueError, httpx2.HTTPError) as error:
        raise SetupError(f"The model {model!r} cannot be read: {' '.join(str(error).split())}") from error
    sizes = _sizes(files, "*.safetensors") or _sizes(files, "pytorch_model*.bin")
    if not sizes or not isinstance(config, dict):
        raise SetupError(f"The model {model!r} has no weights that transformers can load.")
    stated = config.get("text_config", {}) | config
    width = 2 if "16" in str(stated.get("dtype") or stated.get("torch_dtype")) else 4
    version = hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()[:16]
    names = {file.name for file in files}
    return ModelSize(sizes, None if stated.get("quantization_config") else width, version, config, names)


def _sizes(files: list[_File], pattern: str) -> list[int]:
    # Mistral's repositories hold a second copy of the weights under that name.
    return [file.size for file in files if fnmatch(file.name, pattern) and "consolidated" not in file.name]


def _on_hub(model: str) -> tuple[list[_File], bytes]:
    config = Path(
        hf_hub_download(model, _CONFIG)
    ).read_bytes()  # a gated model refuses this, but not a listing
    entries = [entry for entry in list_repo_tree(model) if isinstance(entry, RepoFile)]
    return [_File(entry.path, entry.size, entry.blob_id) for entry in entries], config


def _in_folder(model: str) -> tuple[list[_File], bytes]:
    folder = Path(model).expanduser()
    stats = {path.name: path.stat() for path in folder.iterdir() if path.is_file()}
    files = [_File(name, stat.st_size, str(stat.st_mtime_ns)) for name, stat in stats.items()]
    return files, (folder / _CONFIG).read_bytes()


def _in_s3(model: str) -> tuple[list[_File], bytes]:
    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(model)
    with aws.aws_call(model):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
        entries = [entry for page in pages for entry in page.get("Contents", [])]
        files = [_File(entry["Key"].removeprefix(prefix), entry["Size"], entry["ETag"]) for entry in entries]
        if all(file.name != _CONFIG for file in files):
            raise SetupError(f"There is no model at {model}: it has no {_CONFIG}.")
        return files, s3.get_object(Bucket=bucket, Key=prefix + _CONFIG)["Body"].read()
