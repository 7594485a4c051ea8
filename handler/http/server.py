"""`emberline serve`: uvicorn, with the worker and the sweep on the same event loop."""

import asyncio
import errno
import logging
import signal
import socket
from contextlib import suppress

import uvicorn

from batch.storage import Depot
from batch.worker.polling import keep_sweeping, poll
from batch.worker.worker import Worker
from emberline.protocol.errors import SetupError, Unavailable
from emberline.service import Service
from emberline.settings import Settings
from handler.connections import WatchedConnection
from handler.http.app import create_app
from handler.http.auth import check_listening, warn_of_short_keys, with_secret_key
from handler.preflight import check_depot

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    def __init__(self, service: Service, depot: Depot, *, with_worker: bool) -> None:
        app = create_app(service, depot)
        http = WatchedConnection.lasting(depot.settings.stall_seconds)
        super().__init__(uvicorn.Config(app, http=http, lifespan="off", log_config=None, log_level="warning"))
        self._worker = Worker(depot, service)
        self._with_worker = with_worker
        self._loops: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        worker = self._worker
        with suppress(Unavailable):  # loading the model will say what is wrong
            worker.service.fingerprinter.look_at_files()
        await super().startup(sockets)
        worker.service.backend.start()
        self._loops.append(asyncio.create_task(keep_sweeping(worker.depot, worker.stopping)))
        if self._with_worker:
            self._loops.append(asyncio.create_task(poll(worker)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._worker.depot.settings.drain_seconds
        log.info("Stopping: %d call(s) under way have %d s to finish", len(self.server_state.tasks), seconds)
        self._worker.stopping.set()  # shards are handed on while live calls finish
        asyncio.get_running_loop().call_later(seconds, self._hang_up)
        await asyncio.gather(super().shutdown(sockets), *self._loops)
        self._worker.service.backend.close()

    def _hang_up(self) -> None:
        """Clients take this for an error, and it cancels the work as any disconnect does."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(settings: Settings, *, with_worker: bool) -> None:
    settings = with_secret_key(settings)
    warn_of_short_keys(settings)
    with listen(settings) as listener:
        server = Server(Service(settings), check_depot(Depot.open(settings)), with_worker=with_worker)
        host, port = listener.getsockname()[:2]
        log.info(
            "Serving %s at http://%s:%d/v1", settings.names.id, f"[{host}]" if ":" in host else host, port
        )
        # uvicorn ends by raising the signal again, which would make a clean stop look like a kill.
        signal.signal(signal.SIGTERM, server.handle_exit)
        server.run([listener])


def listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found)  # IPv4 first
        check_listening(settings, str(address[0]))
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        reason = "the port is taken. Stop what holds it, or pass --port" if is_taken else error.strerror
        raise SetupError(f"Cannot listen on {settings.host}:{settings.port}: {reason}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens must not wait for an ACK
    return listener
