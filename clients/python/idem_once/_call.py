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

_MAX_RESTARTS = 3
_MAX_MESSAGE_LENGTH = 2000

# LangGraph's interrupts and MCP's requests for input stop a function in order to call it again.
_INTERRUPTS = {("langgraph", "GraphInterrupt"), ("mcp", "UrlElicitationRequiredError")}

_ids = itertools.count(1)
_tasks: set[asyncio.Task[None]] = set()  # the loop itself keeps none alive


class Work:
    """One run of a function or of a look-up, and how it ended."""

    def __init__(self, asked: Message) -> None:
        self.asked = asked
        self.value: object = None
        self.error: Exception | None = None
        self.result: dict[str, object] = {"outcome": "failed", "message": "the function was interrupted"}
        self.inner_refusals: list[NotDone] = []  # of guarded functions that it called, which speak only for those

    def returned(self, value: object) -> None:
        try:
            self.value, self.result = value, {"outcome": "done", "value": plain(value, "the result", convert=False)}
        except TypeError as error:
            why = f"The function ran, so do not repeat it. But {error}. Have it return plain data."
            self.error = IdemError("response_not_kept", why, self.asked["record"])
            self.result = {"outcome": "not_kept", "message": str(error)}

    def raised(self, error: Exception) -> None:
        classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(error).__mro__}
        is_interrupt = self.asked["type"] == "run" and not classes.isdisjoint(_INTERRUPTS)
        is_refusal = isinstance(error, NotDone) and error not in self.inner_refusals
        outcome = "not_done" if is_refusal or is_interrupt else "failed"
        self.error, self.result = error, {"outcome": outcome, "message": repr(error)[:_MAX_MESSAGE_LENGTH]}


current_work: contextvars.ContextVar[Work] = contextvars.ContextVar("idem_once.current_work")


class Call:
    """It is used once, by `perform` or by `perform_async`."""

    def __init__(
        self,
        supervisor: Supervisor,
        request: Mapping[str, object],
        function: Callable[[], object],
        look_up: Callable[[Mapping[str, object]], object],
    ) -> None:
        self._id = next(_ids)
        self._supervisor, self._request, self._function, self._look_up = supervisor, request, function, look_up
        self._child: Child | None = None
        self._listener: Listener
        self._restarts = 0
        self._abandoned = False
        self._run: Work | None = None  # the function's, once that has begun
        self._last: Message | None = None

    def perform(self) -> object:
        inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        with self._opened(inbox.put):
            while self._last is None:
                if work := self._receive(inbox.get()):
                    with self._reported(work):
                        work.returned(_not_a_coroutine(self._start(work)))
        return self._finish()

    async def perform_async(self) -> object:
        # In a task of its own, the function goes on when its caller is cancelled.
        task = asyncio.create_task(self._relay())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self._abandon()
            raise
        return self._finish()

    async def _relay(self) -> None:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Message] = asyncio.Queue()

        def listener(message: Message) -> None:
            with contextlib.suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(inbox.put_nowait, message)

        with self._opened(listener):
            while self._last is None:
                if work := self._receive(await inbox.get()):
                    with self._reported(work):
                        value = self._start(work)
                        work.returned(await value if inspect.isawaitable(value) else value)

    @contextlib.contextmanager
    def _opened(self, listener: Listener) -> Iterator[None]:
        """Open the call, and see that the child is not left waiting, wherever a KeyboardInterrupt strikes."""
        self._listener = listener
        try:
            self._open()
            yield
        except BaseException:
            if self._run:
                self._send(type="result", result=self._run.result)  # the child ignores a second one
            self._abandon()
            raise

    def _open(self) -> None:
        message = {"id": self._id, "type": "call", **self._request}
        if run := self._run:  # under a child that has died
            message |= {"record": run.asked["record"], "attempt": run.asked["attempt"], "result": run.result}
        try:
            self._child = self._supervisor.child()
        except OSError as error:
            self._listener({"type": "gone", "started": False, "message": str(error)})
            return
        self._child.call(self._id, message, self._listener)
        if self._abandoned:
            self._abandon()

    def _send(self, **members: object) -> None:
        if self._child:
            self._child.send({"id": self._id, **members})

    def _abandon(self) -> None:
        """Say that nobody waits for the answer. A function that has begun goes on, and its result is saved."""
        self._abandoned = True
        self._send(type="cancel", scope=self._request.get("scope"), running=self._run is not None)

    def _receive(self, message: Message) -> Work | None:
        """Act on a message, and return the work that it asks for."""
        if message["type"] in ("run", "lookup"):
            return None if self._abandoned else Work(message)
        is_wanted = self._run is not None or not self._abandoned
        if message["type"] == "gone" and message["started"] and is_wanted and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self._open()
        else:
            self._last = message
        return None

    def _start(self, work: Work) -> object:
        if work.asked["type"] == "lookup":
            return self._look_up(work.asked.get("first", {}))
        self._run = work
        return self._function()

    @contextlib.contextmanager
    def _reported(self, work: Work) -> Iterator[None]:
        token = current_work.set(work)
        try:
            yield
        except Exception as error:
            work.raised(error)
        finally:
            with contextlib.suppress(ValueError):  # a task that is collected unfinished has no context
                current_work.reset(token)
        if work is self._run or not self._abandoned:
            self._send(type="result", result=work.result)

    def _finish(self) -> object:
        if run := self._run:
            if isinstance(run.error, NotDone) and (outer := current_work.get(None)):
                outer.inner_refusals.append(run.error)
            if run.error is not None:
                raise run.error
            return run.value
        last = self._last
        assert last
        if last["type"] == "gone":
            raise IdemError("guard_unavailable", f"The function did not run, as its guard is down: {last['message']}")
        if last["type"] == "error":
            raise IdemError(last["code"], last["message"], last.get("record"), last.get("retry_after"))
        return last.get("text", last.get("value"))


def _not_a_coroutine(value: object) -> object:
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("a plain function returned a coroutine: put the guard's decorator directly on the async def")
    return value
