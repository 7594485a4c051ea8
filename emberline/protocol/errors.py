"""The exception hierarchy, and the conversion of pydantic's validation errors into it.

EmberlineError
├── SetupError             the operator must change something; printed as one line on the terminal
└── ApiError               500; sent to clients, like all its subclasses, in OpenAI's error envelope
    ├── InvalidRequest     400
    │   ├── Unauthorized   401
    │   ├── Forbidden      403
    │   ├── NotFound       404
    │   ├── RequestTimeout 408
    │   ├── Conflict       409
    │   └── TooLarge       413
    ├── DeadlineExceeded   504
    └── Unavailable        503; not the request's fault, so worth retrying
        └── Overloaded     429
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self


class EmberlineError(Exception):
    pass


class SetupError(EmberlineError):
    pass


class ApiError(EmberlineError):
    status: ClassVar[int] = 500
    type: ClassVar[str] = "server_error"
    headers: Mapping[str, str] = {}

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        self.param = param
        self.code = code

    def envelope(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


class InvalidRequest(ApiError):
    status = 400
    type = "invalid_request_error"

    def renamed(self, param: str) -> Self:
        """A copy of this error that names `param`, the field that the caller actually sent."""
        return type(self)(
            self.message.replace(f"'{self.param}'", f"'{param}'", 1), param=param, code=self.code
        )

    @classmethod
    def from_validation(cls, errors: Sequence[Mapping[str, Any]]) -> Self:
        param, reason = explain(errors)
        if errors[0]["type"] == "missing" and param:
            message = f"Missing required parameter: '{param}'."
            return cls(message, param=param, code="missing_required_parameter")
        if errors[0]["type"] == "too_short" and errors[0]["ctx"]["actual_length"] == 0:
            reason = "it is empty"
        subject = f"value for '{param}'" if param else "request body"
        return cls(f"Invalid {subject}: {reason}.", param=param or None, code="invalid_value")


class Unauthorized(InvalidRequest):
    status = 401
    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(InvalidRequest):
    status = 403


class NotFound(InvalidRequest):
    status = 404


class RequestTimeout(InvalidRequest):
    status = 408
    headers = {"Connection": "close"}


class Conflict(InvalidRequest):
    status = 409
    # The SDK retries a 409 unless told not to, but a retry would get the same conflict.
    headers = {"x-should-retry": "false"}


class TooLarge(InvalidRequest):
    status = 413


class DeadlineExceeded(ApiError):
    status = 504
    headers = {"x-should-retry": "false"}  # a retry would take just as long


class Unavailable(ApiError):
    status = 503

    def __init__(self, message: str, *, code: str | None = None, retry_after: float = 1) -> None:
        super().__init__(message, code=code)
        self.headers = {"Retry-After": str(math.ceil(retry_after))}


class Overloaded(Unavailable):
    status = 429
    type = "rate_limit_error"


def explain(errors: Sequence[Mapping[str, Any]]) -> tuple[str, str]:
    """Returns the field of pydantic's first error, written like `messages[0].role`, and its reason."""
    first = errors[0]
    # pydantic puts a union's branch, such as `literal[...]`, in the path, but that is not a field.
    steps = (step for step in first["loc"] if not str(step).startswith("literal["))
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    return path.removeprefix("."), first["msg"].removeprefix("Value error, ")
