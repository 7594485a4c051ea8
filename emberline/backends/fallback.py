"""Answers from this machine's own CPU while the GPU function wakes."""

import logging

from emberline.backends import Backend
from emberline.protocol.deltas import Priority
from emberline.protocol.errors import SetupError, Unavailable
from emberline.protocol.reply import Reply
from emberline.protocol.request import BackendRequest

log = logging.getLogger(__name__)


class FallbackBackend(Backend):
    """`hasty` and `patient` reach the same function. The first try, even if refused, is what wakes it."""

    def __init__(self, hasty: Backend, spare: Backend, patient: Backend) -> None:
        self._hasty, self._spare, self._patient = hasty, spare, patient

    async def prepare(self, request: BackendRequest, priority: Priority) -> Reply:
        if priority is Priority.BATCH:  # it can wait, and has no header to tell of the CPU
            return await self._patient.prepare(request, priority)
        try:
            return await self._hasty.prepare(request, priority)
        except Unavailable as error:
            log.info("Falling back: %s", error)
        try:
            reply = await self._spare.prepare(request, priority)
        except SetupError:  # the model does not fit here
            return await self._patient.prepare(request, priority)
        reply.headers = {"x-emberline-fallback": "cpu"}
        return reply

    def close(self) -> None:
        self._spare.close()
