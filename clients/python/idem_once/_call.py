"""One call of a guarded function. It does what the child says, and decides nothing."""

import asyncio
import contextlib
import contextvars
import inspect
import itertools
import queue
from collections.abc import Callable, Iterator, Mapping

from ._child import Child, Listener, Message, Supervisor
from ._errors import IdemError, NotDone
from ._json import plain

key_source: contextvars.ContextVar[str] = contextvars.ContextVar("idem_once.key_source")

_MAX_RESTARTS = 3
_MAX_MESSAGE_LENGTH = 2000

# LangGraph's interrupts and MCP's requests for input stop a function in order to call it again.
_INTERRUPTS = {("langgraph", "GraphBubbleUp"), ("mcp", "UrlElicitationRequiredError")}

_ids = itertools.count(1)
_tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps none alive


class _Ending:
    """How a function or a look-up ended."""

    def __init__(self, asked: Message) -> None:
        self.asked = asked
        self.value: object = None
        self.error: BaseException | None = None
        self.result: dict[str, object] = {}

    def returned(self, value: object) -> None:
        try:
            self.value, self.result = value, {"outcome": "done", "value": plain(value, "the result", convert=False)}
        except TypeError as error:
            why = f"The function ran, so do not repeat it. But {error}. Have it return plain data."
            self.error = IdemError("response_not_kept", why, self.asked["record"])
            self.result = {"outcome": "not_kept", "message": str(error)}

    def raised(self, error: BaseException) -> None:
        classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__}
        is_interrupt = self.asked["type"] == "run" and not classes.isdisjoint(_INTERRUPTS)
        outcome = "not_done" if isinstance(error, NotDone) or is_interrupt else "failed"
        self.error, self.result = error, {"outcome": outcome, "message": repr(error)[:_MAX_MESSAGE_LENGTH]}


class Call:
    def __init__(
        self,
        supervisor: Supervisor,
        request: Mapping[str, object],
        run: Callable[[], object],
        look_up: Callable[[Mapping[str, object]], object],
    ) -> None:
        self._id = next(_ids)
        self._supervisor, self._request, self._run, self._look_up = supervisor, request, run, look_up
        self._child: Child | None = None
        self._listener: Listener
        self._restarts = 0
        self._running = self._abandoned = False
        self._ending: _Ending | None = None  # the function's
        self._last: Message | None = None

    def perform(self) -> object:
        inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        with self._abandoned_on_error():
            self._open(inbox.put)
            while self._last is None:
                if ending := self._receive(inbox.get()):
                    with self._attempt(ending):
                        ending.returned(_not_awaitable(self._work(ending.asked)))
        return self._finish(self._last)

    async def perform_async(self) -> object:
        # In a task of its own, the function goes on when its caller is cancelled.
        task = asyncio.ensure_future(self._relay())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        with self._abandoned_on_error():
            await asyncio.shield(task)
        assert self._last
        return self._finish(self._last)

    async def _relay(self) -> None:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Message] = asyncio.Queue()

        def listener(message: Message) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(inbox.put_nowait, message)

        with self._abandoned_on_error():
            self._open(listener)
            while self._last is None:
                if ending := self._receive(await inbox.get()):
                    with self._attempt(ending):
                        value = self._work(ending.asked)
                        ending.returned(await value if inspect.isawaitable(value) else value)

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Say that nobody waits for the answer. A function that has begun goes on, and its result is saved."""
        self._abandoned = True
        if self._child:
            scope = self._request.get("scope")
            self._child.send({"id": self._id, "type": "cancel", "scope": scope, "running": self._running})

    def _open(self, listener: Listener) -> None:
        self._listener = listener
        message = {"id": self._id, "type": "call", **self._request}
        if ended := self._ending:
            message |= {"record": ended.asked["record"], "attempt": ended.asked["attempt"], "result": ended.result}
        try:
            self._child = self._supervisor.child()
        except OSError as error:
            listener({"type": "gone", "started": False, "message": str(error)})
            return
        self._child.call(self._id, message, listener)
        if self._abandoned:
            self._abandon()

    def _receive(self, message: Message) -> _Ending | None:
        """Act on a message, and return the place for an ending if it asks for work."""
        if message["type"] in ("run", "lookup"):
            return None if self._abandoned else _Ending(message)
        is_wanted = self._ending is not None or not self._abandoned
        if message["type"] == "gone" and message["started"] and is_wanted and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self._open(self._listener)
        else:
            self._last = message
        return None

    def _work(self, asked: Message) -> object:
        return self._run() if asked["type"] == "run" else self._look_up(asked.get("first", {}))

    @contextlib.contextmanager
    def _attempt(self, ending: _Ending) -> Iterator[None]:
        is_run = self._running = ending.asked["type"] == "run"
        token = key_source.set(ending.asked["key"])
        try:
            yield
        except BaseException as error:
            if not is_run and not isinstance(error, Exception):
                raise
            ending.raised(error)
        finally:
            with contextlib.suppress(ValueError):  # a task that is collected unfinished has no context
                key_source.reset(token)
        if self._child and (is_run or not self._abandoned):
            self._child.send({"id": self._id, "type": "result", "result": ending.result})
        if is_run:
            self._ending, self._running = ending, False

    def _finish(self, last: Message) -> object:
        if self._ending and self._ending.error is not None:
            raise self._ending.error
        if self._ending:
            return self._ending.value
        if last["type"] == "gone":
            raise IdemError("guard_unavailable", f"The function did not run, as its guard does not: {last['message']}")
        if last["type"] == "error":
            raise IdemError(last["code"], last["message"], last.get("record"), last.get("retry_after"))
        return last.get("text", last.get("value"))


def _not_awaitable(value: object) -> object:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("a plain function returned a coroutine: put the guard's decorator directly on the async def")
    return value
