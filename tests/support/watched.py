"""The `emberline` command on the real model, whose steps a test can count, hold or break from outside."""

import json
import sys
import time
from pathlib import Path

from handler.cli import main

WATCHED = [sys.executable, "-P", __file__]  # -P: the files beside this one must not shadow libraries


class Steps:
    """The two processes talk through files in the command's working folder."""

    def __init__(self, folder):
        self._sizes, self._order = folder / "steps", folder / "order"
        self.reset()

    def reset(self):
        self.release()
        self._sizes.write_text("")

    @property
    def sizes(self):
        """How many sequences each step held."""
        return [int(size) for size in self._sizes.read_text().split()]

    def hold(self, after_tokens):
        self._give(["hold", after_tokens])

    def fail(self, after_tokens):
        self._give(["fail", after_tokens])

    def release(self):
        self._give([None, 0])

    def _give(self, order):
        (draft := self._order.with_suffix(".new")).write_text(json.dumps(order))
        draft.replace(self._order)


def _obey(chunks):
    made = max(chunk.sequence.output_length for chunk in chunks)
    while True:
        action, after_tokens = json.loads(Path("order").read_text())
        if action is None or made < after_tokens:
            break
        if action == "fail":
            raise RuntimeError("the device fell over")
        time.sleep(0.02)
    with Path("steps").open("a") as sizes:
        print(len(chunks), file=sizes)


def _watch():
    from emberline.model import loading

    load_model = loading.load_model

    def load_watched(settings):
        model = load_model(settings)
        prepare = model.runner.prepare
        model.runner.prepare = lambda chunks: _obey(chunks) or prepare(chunks)
        return model

    loading.load_model = load_watched


if __name__ == "__main__":
    _watch()
    main()
