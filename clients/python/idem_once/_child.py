"""The child process, and the lines to and from it."""

import contextlib
import json
import os
import pathlib
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TypedDict

_PROTOCOL = 1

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
    """One run of `idem serve`. A thread reads its lines, so that no caller's blocked loop holds up another."""

    def __init__(self, args: list[str], env: Mapping[str, str], cwd: str) -> None:
        packaged = pathlib.Path(__file__).with_name("bin") / ("idem.exe" if os.name == "nt" else "idem")
        self._binary = os.environ.get("IDEM_BIN") or str(packaged)
        # In a session of its own, it does not get the terminal's Ctrl-C. It ends when its input does.
        self._process = subprocess.Popen(
            [self._binary, *args],
            env={**os.environ, **env},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.retired = False  # it takes no more calls
        self._open: dict[int, Listener] = {}
        self._gone: Message = {"type": "gone", "started": True, "message": "it was closed"}
        self._state = threading.Lock()  # for the three above
        self._writing = threading.RLock()
        self._unsent: list[bytes] | None = []  # the lines that wait until it is ready
        _children.add(self)
        self._reader = threading.Thread(target=self._read, name="idem", daemon=True)
        self._reader.start()

    def call(self, id: int, message: Mapping[str, object], listener: Listener) -> None:
        """Send a call. The listener gets its messages, on the reading thread."""
        line = _line(message)
        with self._state:
            if self.retired:
                listener(self._gone)
                return
            self._open[id] = listener
        self._write(line)

    def send(self, message: Mapping[str, object]) -> None:
        self._write(_line(message))

    def close(self) -> None:
        self.retired = True
        self._end_input_if_idle()
        self._reader.join()

    def leave_to_parent(self) -> None:
        """Let go in a forked process. If that kept the pipe open, the child would not see its parent die."""
        self.retired, self._state, self._writing = True, threading.Lock(), threading.RLock()
        self._input.close()
        self._output.close()

    def _write(self, line: bytes) -> None:
        with self._writing, contextlib.suppress(OSError, ValueError):  # it has ended, which the reader tells
            if self._unsent is not None:
                self._unsent.append(line)
                return
            rest = memoryview(line)
            while rest:
                rest = rest[self._input.write(rest) :]

    def _lines(self) -> Iterator[bytes]:
        parts: list[bytes] = []
        while chunk := self._output.read(1 << 16):
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                yield b"".join([*parts, end])
                parts = []
            parts.append(rest)

    def _read(self) -> None:
        failure = None
        try:
            for line in self._lines():
                message: Message = json.loads(line.decode(errors="replace"))
                if message["type"] == "ready":
                    self._begin(message["protocol"])
                elif message["type"] == "failed":
                    failure = message["message"]
                elif listener := self._open.get(message.get("id", 0)):
                    if message["type"] in ("answer", "error"):
                        del self._open[message["id"]]
                        self._end_input_if_idle()
                    listener(message)
        except (ValueError, TypeError, KeyError) as error:
            failure = f"it cannot be understood: {error}"
            self._process.kill()
        self._end(failure)

    def _begin(self, protocol: int) -> None:
        if protocol != _PROTOCOL:
            raise ValueError(f"it speaks protocol {protocol}, and this package speaks {_PROTOCOL}")
        # On a thread of its own: the child may not read on until its answers have been read.
        threading.Thread(target=self._flush, name="idem", daemon=True).start()

    def _flush(self) -> None:
        with self._writing:
            unsent, self._unsent = self._unsent or [], None
            self._write(b"".join(unsent))

    def _end_input_if_idle(self) -> None:
        with self._state:
            if self.retired and not self._open:
                self._input.close()

    def _end(self, failure: str | None) -> None:
        status = self._process.wait()
        why = f"{self._binary}: {failure or f'it ended with status {status}'}"
        with self._writing, self._state:
            self.retired, self._gone = True, {"type": "gone", "started": self._unsent is None, "message": why}
            listeners, self._open = self._open.values(), {}
            self._input.close()
            self._output.close()
        for listener in listeners:
            listener(self._gone)


def _line(message: Mapping[str, object]) -> bytes:
    # The first line break ends any line that a KeyboardInterrupt has cut short.
    return b"\n%s\n" % json.dumps(message, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


class Supervisor:
    """Starts a child when a call needs one."""

    def __init__(self, options: Mapping[str, str | float | bool | None]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        self._env = {f"IDEM_{name.upper()}": str(given.pop(name)) for name in _SECRET_OPTIONS if name in given}
        self._args = ["serve", *(f"--{name.replace('_', '-')}={_flag_value(value)}" for name, value in given.items())]
        self._cwd = os.getcwd()
        self._child: Child | None = None

    def child(self) -> Child:
        with _starting:
            if self._child is None or self._child.retired:
                self._child = Child(self._args, self._env, self._cwd)
            return self._child

    def close(self) -> None:
        if self._child:
            self._child.close()


def _flag_value(value: str | float | bool) -> str:
    return f"{value:f}s" if type(value) in (int, float) else str(value)


_starting = threading.Lock()
_children: weakref.WeakSet[Child] = weakref.WeakSet()


def _after_fork() -> None:
    _starting.release()
    for child in _children:
        child.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_after_fork)
