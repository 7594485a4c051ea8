"""Emberline as a stranger gets it: installed in a clean environment, and run away from the checkout."""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import httpx2
import pytest

from handler.console import CONSOLE_PATHS
from tests.support.functions import CAPITAL
from tests.support.processes import ROOT, SMOL, free_port, running, wait_for
from tests.support.serving import client_for

PACKAGES = ("emberline", "handler", "batch", "infra")
NO_KERNELS = "the CPU kernels need a C compiler"


def run(*command, cwd, **env):
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=1500
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@pytest.fixture(autouse=True)
def away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("EMBERLINE_MODEL", SMOL)


@pytest.fixture
def repository(tmp_path):
    """The working tree as it would be committed, so that nothing built in it can fill a gap."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture
def home(tmp_path):
    """A folder with an empty virtual environment, which is too large to leave behind."""
    (folder := tmp_path / "home").mkdir()
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    yield folder
    shutil.rmtree(folder / "venv")


def install(home, requirement, **env):
    run(
        "venv/bin/pip",
        "install",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        requirement,
        cwd=home,
        **env,
    )


def check_every_file_shipped(home, repository):
    [site] = home.glob("venv/lib/python*/site-packages")
    names = run("git", "ls-files", *PACKAGES, cwd=repository).split()
    shipped = [
        name
        for name in names
        if name.endswith((".py", ".typed")) or "/templates/" in name or "/console/" in name
    ]
    assert {"infra/templates/cpu.yaml", "handler/console/index.html"} <= set(shipped)
    assert [name for name in shipped if not (site / name).is_file()] == []


def check_chat_and_console(home):
    """Returns the server's log."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running(
        [home / "venv/bin/emberline", "serve", "--port", str(port)], log := home / "serve.log"
    ) as server:
        wait_for(f"{url}/ready", server)
        assert "Paris" in client_for(url).chat.completions.create(**CAPITAL).choices[0].message.content
        assert {httpx2.get(url + path).status_code for path in CONSOLE_PATHS} == {200}
    return log.read_text()


def check_batch(home):
    (home / "in.csv").write_text("country\nFrance\nItaly\n")
    options = ["--template", "What is the capital of {country}?", "--max-tokens", "9", "--temperature", "0"]
    run("venv/bin/emberline", "batch", "run", "in.csv", *options, "--out", "out.csv", cwd=home)
    with (home / "out.csv").open(encoding="utf-8-sig") as file:
        france, italy = csv.DictReader(file)
    assert "Paris" in france["response"]
    assert "Rome" in italy["response"]


def build_wheel(repository, home, *options):
    """By way of the sdist."""
    run(sys.executable, "-m", "build", *options, "--outdir", home, repository, cwd=home)
    [wheel] = home.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0] for name in archive.namelist() if ".dist-info/" not in name} == set(
            PACKAGES
        )
        assert "emberline/model/cpu/_portable.abi3.so" in archive.namelist()
    return wheel


def test_the_wheel_holds_every_file_and_serves_on_borrowed_libraries(repository, home):
    wheel = build_wheel(repository, home, "--no-isolation")
    run("venv/bin/pip", "install", "--no-deps", "--no-compile", wheel, cwd=home)
    check_every_file_shipped(home, repository)
    # Python reads no .pth file in a folder that one names, so the editable install stays out of reach.
    [site] = home.glob("venv/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    found = run("venv/bin/python", "-c", "import handler; print(handler.__file__)", cwd=home)
    assert found.startswith(str(site))
    assert NO_KERNELS not in check_chat_and_console(home)


@pytest.mark.slow
def test_the_wheel_that_the_sdist_builds_runs_with_its_kernels(repository, home):
    install(home, build_wheel(repository, home))
    check_every_file_shipped(home, repository)
    assert NO_KERNELS not in check_chat_and_console(home)
    check_batch(home)


@pytest.mark.slow
def test_an_install_from_git_with_no_compiler_says_so_and_runs(repository, home):
    install(home, f"git+{repository.as_uri()}", CC="false")
    check_every_file_shipped(home, repository)
    assert NO_KERNELS in check_chat_and_console(home)
    check_batch(home)
