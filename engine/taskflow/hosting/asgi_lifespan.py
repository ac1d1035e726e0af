"""Starting and stopping an ASGI app as a server does, by the lifespan protocol."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

#: Each framework has its own types for the scope and the two channels.
App = Callable[[Any, Any, Any], Awaitable[None]]
Message = dict[str, Any]


@asynccontextmanager
async def lifespan_of(app: App, state: dict[str, Any]) -> AsyncIterator[None]:
    """The app puts into `state` what a server would hand to each request."""
    to_app: asyncio.Queue[Message] = asyncio.Queue()
    from_app: asyncio.Queue[Message | None] = asyncio.Queue()
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    running = asyncio.ensure_future(app(scope, to_app.get, from_app.put))
    running.add_done_callback(lambda _: from_app.put_nowait(None))

    async def go_through(stage: str) -> None:
        to_app.put_nowait({"type": f"lifespan.{stage}"})
        answer = await from_app.get()
        if answer and answer["type"] == f"lifespan.{stage}.complete":
            return
        if running.done():
            running.result()  # its own exception says more than its message
        raise RuntimeError(f"The app's {stage} failed. {(answer or {}).get('message') or 'It gave no reason.'}")

    def pass_on_a_failure(_: object) -> None:
        """As when a task in its group fails. The block must not go on with what the app has closed."""
        if holder and (running.cancelled() or running.exception()):
            holder.cancel()

    holder = asyncio.current_task()
    try:
        await go_through("startup")
        running.add_done_callback(pass_on_a_failure)
        try:
            yield
        finally:
            running.remove_done_callback(pass_on_a_failure)
            await go_through("shutdown")
    finally:
        running.cancel()
