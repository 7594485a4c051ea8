"""Takes calls from Lambda, as many at once as it allows, for one process and one model."""

import asyncio
import json
import logging
import os
from typing import Any, cast

from batch.worker.polling import stop_on_signals, unless_stopped
from emberline.protocol.errors import SetupError
from handler.aws_lambda.events import Function, is_background
from handler.aws_lambda.runtime import StreamedCall
from handler.aws_lambda.runtime_api import Invocation, RuntimeApi

log = logging.getLogger(__name__)


def run_runtime() -> None:
    if not (address := os.environ.get("AWS_LAMBDA_RUNTIME_API")):
        raise SetupError("AWS_LAMBDA_RUNTIME_API is not set. Outside Lambda, use `emberline serve`.")
    asyncio.run(_run(RuntimeApi(address), int(os.environ.get("AWS_LAMBDA_MAX_CONCURRENCY", 0))))


async def _run(api: RuntimeApi, managed_slots: int) -> None:
    try:
        function = Function.open(raise_load_errors=bool(managed_slots))
        # Managed Instances allow 900 s for this. An ordinary function has 10, and leaves it to a call.
        if managed_slots:
            await function.worker.service.backend.wait_until_ready()
    except Exception as error:
        await api.post_error("init/error", error)
        raise
    slots = managed_slots or 1
    function.most_batch_calls = max(1, slots - max(1, slots // 4))
    stop_on_signals(function.worker)
    await asyncio.gather(*(_serve_slot(api, function) for _ in range(slots)))
    function.worker.service.backend.close()


async def _serve_slot(api: RuntimeApi, function: Function) -> None:
    stopping = function.worker.stopping
    while not stopping.is_set() and (invocation := await unless_stopped(api.next(), stopping)):
        try:
            await _answer(function, invocation)
        except Exception as error:
            log.exception("The call %s failed", invocation.aws_request_id)
            await _report(invocation, error)


async def _answer(function: Function, invocation: Invocation) -> None:
    event = json.loads(invocation.payload)
    if is_background(event):
        await invocation.respond(await function.background(event, invocation))
    else:
        request = function.http.infer(event, cast(Any, invocation))
        await StreamedCall(invocation, request.body).run(function.http.app, request.scope)


async def _report(invocation: Invocation, error: Exception) -> None:
    try:
        await invocation.fail(error)
    except Exception as refusal:  # the call has timed out; the others in this process must go on
        log.warning("Lambda no longer takes a reply to %s: %s", invocation.aws_request_id, refusal)
