"""A model's files: out of the hub into a folder or S3, and from there to where they can be loaded."""

import hashlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from emberline.protocol.errors import SetupError
from emberline.settings import Settings

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", "LICENSE*"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*", "consolidated*", "runs/*"]


def locate(settings: Settings) -> str | Path:
    """What to hand to `from_pretrained`."""
    if settings.model.startswith("s3://"):
        return _download(settings.model)
    if not settings.model_is_folder:
        return settings.model
    if not (folder := Path(settings.model).expanduser()).is_dir():
        raise SetupError(f"The model folder {settings.model!r} does not exist.")
    return folder


def bake(settings: Settings, out: str) -> None:
    """Put the model where a later start needs no hub."""
    if not out.startswith("s3://"):
        _save(settings, Path(out))
        return
    with tempfile.TemporaryDirectory() as folder:
        _save(settings, Path(folder))
        _upload(Path(folder), out)


def _save(settings: Settings, folder: Path) -> None:
    source = locate(settings)
    if isinstance(source, Path):
        shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        return
    from huggingface_hub import snapshot_download

    for weights in ("*.safetensors", "pytorch_model*.bin"):
        try:
            snapshot_download(
                source,
                local_dir=folder,
                allow_patterns=[*_SMALL_FILES, weights],
                ignore_patterns=_OTHER_RUNTIMES,
            )
        except (OSError, ValueError) as error:
            raise SetupError(
                f"The model {source!r} cannot be fetched: {' '.join(str(error).split())}"
            ) from error
        shutil.rmtree(folder / ".cache", ignore_errors=True)
        if any(folder.glob(weights)):
            return
    raise SetupError(f"The model {source!r} has no weights that transformers can load.")


def _upload(folder: Path, url: str) -> None:
    from emberline import aws

    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(url)
    with aws.aws_call(url):
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as stream:
                s3.upload_fileobj(stream, bucket, prefix + path.relative_to(folder).as_posix())


def _download(url: str) -> Path:
    from emberline import aws

    s3, (bucket, prefix) = aws.client("s3"), aws.split_s3_url(url)
    with aws.aws_call(url):
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        objects = {
            entry["Key"].removeprefix(prefix): entry for page in pages for entry in page.get("Contents", [])
        }
    if "config.json" not in objects:
        raise SetupError(f"There is no model at {url}: it has no config.json.")
    # Named after the content, so that a restart reuses it and a changed model does not.
    version = hashlib.sha256(ascii([(name, entry["ETag"]) for name, entry in objects.items()]).encode())
    folder = Path(tempfile.gettempdir(), f"emberline-model-{version.hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    names = [
        name for name in objects if not {"", ".."} & set(name.split("/")) and not (folder / name).exists()
    ]
    needed, free = sum(objects[name]["Size"] for name in names), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(f"{url} needs {needed >> 20} MB in {folder.parent}, which has {free >> 20} MB free.")

    def fetch(name: str) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        s3.download_file(bucket, prefix + name, str(folder / name))  # renamed into place when whole

    with aws.aws_call(url), ThreadPoolExecutor(3) as pool:
        list(pool.map(fetch, names))
    return folder
