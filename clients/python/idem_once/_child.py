"""The child process, and the lines to and from it."""

import atexit
import contextlib
import io
import json
import os
import pathlib
import queue
import signal
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import TypedDict

_PROTOCOL = 1
_EXIT_WAIT_SECONDS = 5

# These can hold a password, which every user of the machine could read in a command line.
_SECRET_OPTIONS = ("store", "journal", "notify")


class Message(TypedDict, total=False):
    """A line from the child. The type "gone" is ours: it has ended, and `started` says whether it was ever ready."""

    type: str
    id: int
    protocol: int
    record: str
    attempt: str
    key: str
    first: dict[str, object]
    value: object
    text: str
    code: str
    message: str
    retry_after: float
    started: bool


Listener = Callable[[Message], None]


class Child:
    """One run of `idem serve`.

    One thread reads its lines, and another writes to it. So a full pipe blocks no event loop, a blocked
    loop holds up no other caller, and no KeyboardInterrupt cuts a line short.
    """

    def __init__(self, args: list[str], env: Mapping[str, str], cwd: str) -> None:
        packaged = pathlib.Path(__file__).with_name("bin") / ("idem.exe" if os.name == "nt" else "idem")
        self._binary = os.environ.get("IDEM_BIN") or str(packaged)
        self._process = subprocess.Popen(
            [self._binary, *args],
            env={**os.environ, **env},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,  # a buffer has a lock, which a forked process could find held for good
            start_new_session=True,  # away from the terminal's Ctrl-C: it ends when its input does
        )
        assert isinstance(self._process.stdin, io.FileIO) and isinstance(self._process.stdout, io.FileIO)
        self._input, self._output = self._process.stdin, self._process.stdout
        self._lines = io.BufferedReader(self._output)
        # An event is set once the lines before it are written. None ends the input.
        self._outbox: queue.SimpleQueue[bytes | threading.Event | None] = queue.SimpleQueue()
        self._started = False
        self._lock = threading.RLock()  # for the two below
        self._open: dict[int, Listener] = {}
        self.gone: Message | None = None  # why it takes no more calls
        _children.add(self)
        self._reader = threading.Thread(target=self._read, name="idem reader", daemon=True)
        self._reader.start()

    def call(self, id: int, message: Mapping[str, object], listener: Listener) -> None:
        """Send a call. The listener gets its messages, on the reading thread."""
        line = _line(message)
        with self._lock:
            if self.gone:
                listener(self.gone)
            else:
                self._open[id] = listener
                self._outbox.put(line)

    def send(self, message: Mapping[str, object]) -> None:
        self._outbox.put(_line(message))

    def flush(self) -> None:
        """Wait until all is written: a cancellation or a result that came last would be lost at exit."""
        if self._started and not self._input.closed:
            written = threading.Event()
            self._outbox.put(written)
            written.wait(_EXIT_WAIT_SECONDS)

    def end_input(self) -> None:
        self._outbox.put(None)

    def close(self) -> None:
        with self._lock:
            self.gone = self.gone or {"type": "gone", "started": True, "message": "it was closed"}
            if self._open:  # the last answer ends it, and may have to wait for this very thread
                return
        self.end_input()
        self._reader.join()

    def leave_to_parent(self) -> None:
        """Let go in a forked process. If that kept the pipe open, the child would not see its parent die."""
        self._lock, self._started = threading.RLock(), False
        self._end("it belongs to the process that this one was forked from")

    def _write(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # or the child's death would kill a program that lets SIGPIPE do so
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with self._input, contextlib.suppress(OSError):  # it has ended, which the reader tells
            while item := self._outbox.get():
                if isinstance(item, threading.Event):
                    item.set()
                    continue
                rest = memoryview(item)
                while rest:
                    rest = rest[self._input.write(rest) :]

    def _read(self) -> None:
        failure = None
        try:
            for line in self._lines:
                if not line.endswith(b"\n"):  # it died as it wrote
                    break
                message: Message = json.loads(line.decode(errors="replace"))
                if message["type"] == "ready":
                    self._begin(message["protocol"])
                elif message["type"] == "failed":
                    failure = message["message"]
                else:
                    self._deliver(message)
        except Exception as error:
            failure = f"it cannot be understood: {error}"
            self._process.kill()
        status = self._process.wait()
        self._end(failure or f"it ended with status {status}")

    def _begin(self, protocol: int) -> None:
        if protocol != _PROTOCOL:
            raise ValueError(f"it speaks protocol {protocol}, and this package speaks {_PROTOCOL}")
        threading.Thread(target=self._write, name="idem writer", daemon=True).start()
        self._started = True

    def _deliver(self, message: Message) -> None:
        with self._lock:
            is_last = message["type"] in ("answer", "error")
            listener = (self._open.pop if is_last else self._open.get)(message.get("id", 0), None)
            if self.gone and not self._open:
                self.end_input()
        if listener:
            listener(message)

    def _end(self, why: str) -> None:
        gone: Message = {"type": "gone", "started": self._started, "message": f"{self._binary}: {why}"}
        with self._lock:
            self.gone, listeners, self._open = gone, self._open.values(), {}
        self._output.close()
        if self._started:
            self.end_input()
        else:  # there is no writer to do it
            self._input.close()
        for listener in listeners:
            listener(gone)


def _line(message: Mapping[str, object]) -> bytes:
    # A lone surrogate has no UTF-8, and Python's escape for it is JSON's too.
    return json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace") + b"\n"


class Supervisor:
    """Starts a child when a call needs one."""

    def __init__(self, options: Mapping[str, object]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        self._env = {f"IDEM_{name.upper()}": str(given.pop(name)) for name in _SECRET_OPTIONS if name in given}
        self._args = ["serve", *(f"--{name.replace('_', '-')}={_flag_value(value)}" for name, value in given.items())]
        self._cwd = os.getcwd()
        self._child: Child | None = None

    def child(self) -> Child:
        with _starting:
            if self._child is None or self._child.gone:
                self._child = Child(self._args, self._env, self._cwd)
                # Or a program that makes an Idem for each request would pile up children.
                weakref.finalize(self, self._child.end_input).atexit = False  # type: ignore[misc]
            return self._child

    def close(self) -> None:
        if self._child:
            self._child.close()


def _flag_value(value: object) -> str:
    return f"{value:f}s" if type(value) in (int, float) else str(value)


_starting = threading.RLock()  # a fork waits for it, so as to inherit no pipe that is not in _children
_children: weakref.WeakSet[Child] = weakref.WeakSet()


@atexit.register
def _before_exit() -> None:
    with _starting:
        for child in _children:
            child.flush()


def _after_fork() -> None:
    _starting.release()
    for child in _children:
        child.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_after_fork)
