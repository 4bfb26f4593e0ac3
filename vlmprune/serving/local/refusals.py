"""Refusing a request: the limit on its size, and errors in the shape that OpenAI's clients read."""

from typing import Any

from starlette.responses import JSONResponse


def refusal(message: str, status: int) -> JSONResponse:
    return JSONResponse(
        {"error": {"message": message, "type": "invalid_request_error", "code": status}}, status
    )


async def on_error(request: object, error: Exception) -> JSONResponse:
    return refusal(str(getattr(error, "detail", error)), getattr(error, "status_code", 400))


class BodyLimit:
    """ASGI middleware. It must come first, as transformers' own reads a whole body ahead."""

    def __init__(self, app: Any, most_bytes: int) -> None:
        self.app, self.most_bytes = app, most_bytes

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        messages: list[Any] = []
        size = int(dict(scope["headers"]).get(b"content-length", 0))
        received = 0
        while max(size, received) <= self.most_bytes and (not messages or messages[-1].get("more_body")):
            messages.append(await receive())
            received += len(messages[-1].get("body", b""))
        if max(size, received) > self.most_bytes:
            detail = f"a request may be {self.most_bytes:,} bytes at most (--max-request-mb)"
            await refusal(detail, 413)(scope, receive, send)
            return

        async def replay() -> Any:
            return messages.pop(0) if messages else await receive()

        await self.app(scope, replay, send)
