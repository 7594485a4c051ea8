"""An event loop on simulated time, whose "threads" take turns in a repeatable order."""

import asyncio
import selectors

import greenlet


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything is waiting, and nothing will ever wake it"
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, call, *arguments):
        future = self.create_future()

        def thread():
            try:
                result = call(*arguments)
            except Exception as error:
                if not future.done():
                    future.set_exception(error)
            else:
                if not future.done():
                    future.set_result(result)

        self.call_soon(lambda: greenlet.greenlet(thread).switch())
        return future

    def block(self, seconds):
        """Called in a "thread": lets all else run meanwhile."""
        current = greenlet.getcurrent()
        self.call_later(seconds, current.switch)
        current.parent.switch()
