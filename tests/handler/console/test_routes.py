"""What the server sends for the console. No browser is needed."""

import re
from urllib.parse import urljoin

import httpx2
import pytest

from handler.console import CONSOLE_PATHS
from tests.handler.console.actions import KEY


@pytest.fixture(scope="module")
def replies(url):
    with httpx2.Client(base_url=url) as client:
        return {path: client.get(path) for path in CONSOLE_PATHS}


def test_the_page_and_its_assets_need_no_key_and_the_api_still_does(url, replies):
    assert {reply.status_code for reply in replies.values()} == {200}
    for path in ("/v1/models", "/v1/batches", "/assets/absent.js"):
        assert httpx2.get(url + path).status_code == 401


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        ("/", "text/html"),
        ("/assets/main.js", "text/javascript"),
        ("/assets/base.css", "text/css"),
        ("/assets/icon.svg", "image/svg+xml"),
    ],
)
def test_each_kind_has_its_type(replies, path, kind):
    assert replies[path].headers["content-type"].split(";")[0] == kind
    assert replies[path].headers["x-content-type-options"] == "nosniff"


def test_the_policy_allows_nothing_inline_and_no_other_site(replies):
    [policy] = {reply.headers["content-security-policy"] for reply in replies.values()}
    directives = dict(directive.split(" ", 1) for directive in policy.split("; "))
    assert {value for name, value in directives.items() if name.endswith("-src")} == {"'self'", "'none'"}
    for name in ("default-src", "base-uri", "form-action", "frame-ancestors"):
        assert directives[name] == "'none'"
    assert directives["require-trusted-types-for"] == "'script'"


def test_what_is_served_is_exactly_what_the_page_refers_to(replies):
    named = {"/"}
    for path, reply in replies.items():
        links = re.findall(r'"((?:\./|assets/)[\w-]+\.\w+)"', reply.text)
        named.update(urljoin(path if link.startswith(".") else "/", link) for link in links)
    assert named == CONSOLE_PATHS


def test_no_other_file_of_the_package_is_served(url):
    for path in ("/__init__.py", "/assets/__init__.py", "/assets/"):
        assert httpx2.get(url + path, headers={"Authorization": f"Bearer {KEY}"}).status_code == 404


def test_the_openapi_schema_leaves_it_out(url):
    paths = httpx2.get(f"{url}/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()["paths"]
    assert "/v1/batches" in paths
    assert not CONSOLE_PATHS & paths.keys()
