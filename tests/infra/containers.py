"""Builds and runs Dockerfile.gpu: with Docker, or where there is no engine with buildah, as root."""

import json
import os
import shutil
import ssl
import subprocess
import uuid
from contextlib import contextmanager, suppress

import psutil

from tests.infra.tools import succeeds
from tests.support.processes import ROOT, running

_BASE_PACKAGES = "python3,python3-venv,libpython3-dev,ca-certificates"
_KEPT = ROOT / "build/image"  # between runs, as Docker keeps its layers
_TRUSTED = "/etc/ssl/certs/ca-certificates.crt"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def repeated(flag, values):
    return [part for name, value in values.items() for part in (flag, f"{name}={value}")]


class Docker:
    keeps_layers = True

    def build(self, context, target, name=None, **arguments):
        tag = f"emberline-test:{name or target}"
        options = ["-f", context / "Dockerfile.gpu", "--target", target, "--tag", tag]
        subprocess.run(
            ["docker", "build", *options, *repeated("--build-arg", arguments), context], check=True
        )
        return tag

    def layers(self, image):
        return json.loads(output_of("docker", "image", "inspect", image))[0]["RootFS"]["Layers"]

    def shell(self, image, script):
        return output_of("docker", "run", "--rm", "--entrypoint=sh", image, "-c", script)

    @contextmanager
    def start(self, image, log, env):
        name = f"emberline-test-{uuid.uuid4().hex[:8]}"
        options = ["--name", name, "--network=host", "--read-only", "--tmpfs=/tmp:exec,mode=1777"]
        try:
            with running(["docker", "run", *options, *repeated("--env", env), image], log) as process:
                yield process
        finally:
            succeeds("docker", "rm", "--force", name)

    def close(self):
        pass


class Buildah:
    """It pulls nothing: the base is made by debootstrap, and reaches the indexes as this machine does."""

    def __init__(self):
        self.keeps_layers = succeeds(
            *self._command("overlay"), "info"
        )  # vfs would copy the image at each step
        self._buildah = self._command("overlay" if self.keeps_layers else "vfs")
        self._wheels = os.environ.get("PIP_FIND_LINKS")
        self._make_base()

    def build(self, context, target, name=None, **arguments):
        options = ["-f", context / "Dockerfile.gpu", "--target", target, "--tag", name or target]
        options += ["--isolation=chroot", "--pull-never", f"--layers={self.keeps_layers}"]
        if self._wheels:
            options += ["--volume", f"{self._wheels}:{self._wheels}:ro"]
            arguments |= {"TORCH_BACKEND": "", "VISION": ""}
        arguments = repeated("--build-arg", arguments | {"BASE": "localhost/debian-python"})
        subprocess.run([*self._buildah, "build", *options, *arguments, context], check=True)
        return f"localhost/{name or target}"

    def layers(self, image):
        return self._inspect(image)["rootfs"]["diff_ids"]

    def shell(self, image, script):
        return output_of(*self._run(image, {}), "sh", "-c", script)

    @contextmanager
    def start(self, image, log, env):
        with running([*self._run(image, env), *self._inspect(image)["config"]["Entrypoint"]], log) as process:
            try:
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    for child in reversed(psutil.Process(process.pid).children(recursive=True)):
                        child.kill()

    def close(self):
        output_of(*self._buildah, "rm", "--all")

    def _command(self, driver):
        places = ["--root", _KEPT / driver, "--runroot", _KEPT / f"{driver}-run"]
        return ["buildah", *places, "--storage-driver", driver]

    def _inspect(self, image):
        return json.loads(output_of(*self._buildah, "inspect", "--type=image", image))["OCIv1"]

    def _run(self, image, env):
        container = output_of(*self._buildah, "from", "--pull-never", image).strip()
        return [*self._buildah, "run", "--isolation=chroot", *repeated("--env", env), container, "--"]

    def _make_base(self):
        container = output_of(*self._buildah, "from", "scratch").strip()
        output_of(*self._buildah, "add", container, _debian(), "/")
        output_of(
            *self._buildah, "copy", container, ssl.get_default_verify_paths().cafile or _TRUSTED, _TRUSTED
        )
        env = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
        env |= {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SSL_CERT_FILE": _TRUSTED, "PIP_CERT": _TRUSTED}
        env |= {"UV_FIND_LINKS": self._wheels} if self._wheels else {}
        output_of(*self._buildah, "config", *repeated("--env", env), container)
        output_of(*self._buildah, "commit", "--quiet", "--rm", "--timestamp=0", container, "debian-python")


def _debian():
    """A minimal Debian with Python, made on first use."""
    archive = _KEPT / "debian-python.tar"
    if not archive.exists():
        tree = archive.with_suffix("")
        shutil.rmtree(tree, ignore_errors=True)
        tree.mkdir(parents=True)
        output_of("debootstrap", "--variant=minbase", f"--include={_BASE_PACKAGES}", "bookworm", tree)
        output_of("tar", "-cf", f"{archive}.part", "--exclude=*.deb", "--exclude=./dev/*", "-C", tree, ".")
        shutil.move(f"{archive}.part", archive)
        shutil.rmtree(tree)
    return archive
