"""A model's files: out of the hub into a folder or S3, and from there to where they can be loaded."""

import hashlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from emberline.model.spec import checks
from emberline.protocol.errors import SetupError
from emberline.settings import Settings

_CONFIG = "config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "LICENSE*"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "consolidated*", "runs/*"]

SMALL_FILES = ("*.json", "*.jinja")


def locate(settings: Settings) -> str | Path:
    """What to hand to `from_pretrained`."""
    checks.check_not_a_file(settings.model)
    if settings.model.startswith("s3://"):
        return _download(settings.model)
    if not settings.model_is_folder:
        return settings.model
    if not (folder := Path(settings.model).expanduser()).is_dir():
        raise SetupError(f"The model folder {settings.model!r} does not exist.")
    return folder


def bake(settings: Settings, out: str) -> None:
    """Put the model where a later start needs no hub."""
    source = locate(settings)
    folder = None if out.startswith("s3://") else Path(out).expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, so that a download is moved into place and not copied.
    with tempfile.TemporaryDirectory(prefix=".bake-", dir=folder) as scratch:
        whole = source if isinstance(source, Path) else _fetch(source, Path(scratch))
        checks.check_kind(settings.model, whole)
        checks.check_whole(settings.model, whole)
        files = _files_in(whole)
        if _CONFIG not in files:
            raise SetupError(f"There is no model at {settings.model}: it has no {_CONFIG}.")
        if strays := sorted((_files_in(folder) if folder else objects_at(out)).keys() - files.keys()):
            # Another model's weights could be loaded in place of these.
            raise SetupError(
                f"{out} holds files of something else, such as {strays[0]}. Choose an empty place."
            )
        files[_CONFIG] = files.pop(_CONFIG)  # last, so that half a first bake is not taken for a model
        if folder:
            _place(files, folder, move=not isinstance(source, Path))
        else:
            _upload(files, out)


def _fetch(model: str, folder: Path) -> Path:
    from huggingface_hub import snapshot_download

    for weights in ("*.safetensors", "pytorch_model*.bin"):
        try:
            snapshot_download(
                model,
                local_dir=folder,
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=_OTHER_RUNTIMES,
            )
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise SetupError(f"The model {model!r} cannot be fetched: {reason}") from error
        if any(folder.glob(weights)):
            return folder
    checks.check_kind(model, folder)  # which may know why
    raise SetupError(f"The model {model!r} has no weights that transformers can load.")


def _files_in(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path for name, path in paths.items() if _is_plain(name)}


def objects_at(url: str) -> dict[str, Any]:
    from emberline import aws

    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(url)
    with aws.aws_call(url):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = {
            entry["Key"].removeprefix(prefix): entry for page in pages for entry in page.get("Contents", [])
        }
    return {name: entry for name, entry in objects.items() if _is_plain(name)}


def _is_plain(name: str) -> bool:
    """Not hidden, not a folder's marker, and not a way out of the folder."""
    return all(part and not part.startswith(".") for part in name.split("/"))


def _place(files: dict[str, Path], folder: Path, *, move: bool) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if move:
            path.replace(folder / name)
        else:
            shutil.copyfile(path, folder / name)


def _upload(files: dict[str, Path], url: str) -> None:
    from emberline import aws

    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(url)
    with aws.aws_call(url):
        for name, path in files.items():
            s3.upload_file(str(path), bucket, prefix + name)


def _download(url: str) -> Path:
    from emberline import aws

    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(url)
    if _CONFIG not in (objects := objects_at(url)):
        raise SetupError(f"There is no model at {url}: it has no {_CONFIG}.")
    # Named after the content, so that a restart reuses it and a changed model does not.
    version = hashlib.sha256(ascii([(name, entry["ETag"]) for name, entry in objects.items()]).encode())
    folder = Path(tempfile.gettempdir(), f"emberline-model-{version.hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    names = [name for name in objects if not (folder / name).exists()]
    needed, free = sum(objects[name]["Size"] for name in names), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(f"{url} needs {needed >> 20} MB in {folder.parent}, which has {free >> 20} MB free.")

    def fetch(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(bucket, prefix + name, str(folder / name))  # renamed into place when whole

    with aws.aws_call(url), ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch, names))
    return folder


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
