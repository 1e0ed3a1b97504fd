"""Failures that a person is meant to read."""


class StartupError(Exception):
    """A process cannot start. The message is one line that names the cause."""


class GrammarError(ValueError):
    """A grammar cannot be used. The message names the cause."""


class RequestError(Exception):
    """A request is refused. The front end renders this in its dialect's error shape."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after

    @property
    def kind(self) -> str:
        if self.status >= 500:
            return "server_error"
        return "rate_limit_error" if self.status == 429 else "invalid_request_error"

    def body(self) -> dict[str, dict[str, str | None]]:
        """In OpenAI's shape, which is the server's own too."""
        error = {"message": self.message, "type": self.kind, "param": self.param, "code": self.code}
        return {"error": error}
