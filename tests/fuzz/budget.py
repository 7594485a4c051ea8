"""How long the fuzz tests run: one seeded round by default, and round after round under `make fuzz`."""

import faulthandler
import functools
import itertools
import os
import resource
import sys
import time

from hypothesis import HealthCheck, Phase, seed, settings

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
MEMORY_BYTES = 4 * 2**30
ROUND_SECONDS = 300  # a round that takes longer has hung


def fuzz(test):
    """Goes above `@given`."""
    test = settings(
        max_examples=100,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate],  # shrinking a failure could pass for a hang
    )(test)

    @functools.wraps(test)
    def run_rounds(*arguments, **fixtures):
        if SECONDS:  # the cap lasts as long as the process, so it is not for a run of the whole suite
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        deadline = time.monotonic() + SECONDS
        for number in itertools.count():
            faulthandler.dump_traceback_later(ROUND_SECONDS, exit=True, file=sys.__stderr__)
            try:
                seed(number)(test)(*arguments, **fixtures)
            finally:
                faulthandler.cancel_dump_traceback_later()
            if time.monotonic() >= deadline:
                print(f"{test.__name__}: {number + 1} rounds of 100 examples")
                return

    return run_rounds
