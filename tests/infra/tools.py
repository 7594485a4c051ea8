"""Programs that are not Python libraries of ours."""

import functools
import shutil
import subprocess

from tests.support.processes import ROOT


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True, timeout=60).returncode == 0
    except OSError:
        return False


@functools.cache
def has_docker_engine():
    return succeeds("docker", "info")


def from_conda_forge(name, package, program):
    """The program's path, installed on first use, or None with no micromamba to install it."""
    folder = ROOT / f".venv-{name}"
    if not (folder / "bin" / program).exists():
        if not shutil.which("micromamba"):
            return None
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", package], check=True
        )
    return folder / "bin" / program
