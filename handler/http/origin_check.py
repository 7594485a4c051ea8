"""Blocks requests from other websites' pages to a server with no API key, which trusts all local callers."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from emberline.protocol.errors import Forbidden
from emberline.settings import Settings
from handler.http.errors import error_response


class OriginCheck:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Forbidden | None:
        # DNS rebinding: a site can point its own name at 127.0.0.1, which makes its pages same-origin.
        if not self._is_this_machine(headers.get("host", "localhost")):
            message = "With no API key, this server answers only as localhost. Set EMBERLINE_API_KEY."
            return Forbidden(message, code="foreign_host")
        if not self._is_welcome(headers):
            message = "With no API key, this server refuses other sites' pages. See EMBERLINE_CORS_ORIGINS."
            return Forbidden(message, code="foreign_origin")
        return None

    def _is_this_machine(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            is_named = name in ("localhost", self._settings.host.lower()) or name.endswith(".localhost")
            return is_named or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False

    def _is_welcome(self, headers: Headers) -> bool:
        if origin := headers.get("origin"):
            is_own = origin.partition("://")[2] == headers.get("host")
            return is_own or not {origin, "*"}.isdisjoint(self._settings.cors_origins)
        # A browser sends no Origin header for an image, a script or a link. Only a link is let through.
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        return not is_foreign or headers.get("sec-fetch-dest") == "document"
