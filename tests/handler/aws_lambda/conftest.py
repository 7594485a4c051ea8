import sys

import pytest

from tests.support.aws import Aws
from tests.support.functions import deployed
from tests.support.processes import eventually
from tests.support.watched import WATCHED, Steps

SLOTS = 8

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # they read /proc, and Lambda is Linux


@pytest.fixture(scope="package")
def managed_instance(emulator, tmp_path_factory):
    """A function as Managed Instances run it. Like the GPU function, it has no key."""
    folder, env = tmp_path_factory.mktemp("managed"), {"AWS_ENDPOINT_URL": emulator}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", emulator)
        aws = Aws.create("managed")
    steps = Steps(folder)
    env["AWS_LAMBDA_MAX_CONCURRENCY"] = str(SLOTS)
    with deployed(folder, [*WATCHED, "lambda"], env, allow_anonymous=True, **aws.settings) as function:
        steps.reset()  # loading ends with a trial step
        function.aws, function.steps = aws, steps
        yield function


@pytest.fixture
def gpu(managed_instance):
    """After every test, the one process must be alive with all its slots free."""
    function = managed_instance
    yield function
    function.steps.release()
    eventually(lambda: len(function.service.free_slots) == SLOTS)
    assert function.process.poll() is None
    function.service.reset()
    function.steps.reset()


@pytest.fixture
def no_hub(tmp_path):
    """The variables of a machine with no hub and no cache of one."""
    cache = str(tmp_path / "no-cache")
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "HF_HUB_CACHE": cache, "TMPDIR": str(tmp_path)}
