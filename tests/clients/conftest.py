import pytest

from tests.support.processes import serve_process


@pytest.fixture(scope="package")
def url(tmp_path_factory):
    """`emberline serve` on SmolLM2."""
    with serve_process(tmp_path_factory.mktemp("server")) as (url, _):
        yield url
