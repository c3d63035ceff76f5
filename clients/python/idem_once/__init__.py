"""Run a tool function once for each intent, however often it is retried."""

import functools
import hashlib
import inspect
import math
import os
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Literal, ParamSpec, Protocol, TypedDict, TypeVar, cast, overload

from ._arguments import REPEAT_OF, Arguments, Parameters, check_helper, is_method
from ._call import Call, current_work
from ._child import Supervisor
from ._errors import IdemError, NotDone
from ._json import plain

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Action", "Idem", "IdemError", "NotDone"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., object])


class Action(TypedDict, total=False):
    """What makes two calls of a function the same action. Times are in seconds."""

    name: str
    """By default the function's. Changing it runs old calls again."""
    fields: Sequence[str]
    """The arguments that make it the same action, for 24 hours. With none, an equal call within 10 minutes is."""
    ignore: Sequence[str]
    """The arguments that may differ in a retry, such as text that a model wrote."""
    scope: str | Callable[..., object]
    """Whose call it is. A task's id here makes the same action in a later task a new one. A method needs one."""
    lookup: Callable[..., object]
    """Finds out what became of a call whose outcome is unknown. It returns the result, or raises NotDone."""
    labels: Sequence[str]
    """More arguments for the journal, to search by."""
    exact: bool
    """Lets `fields` that differ only in case or spelling be different actions."""
    repeats: Literal["auto", "replay", "ask", "run"]
    """What becomes of an equal call with no `fields`, once the first was answered."""
    repeat_of: bool
    """Lets an argument `repeat_of` repeat an action that has `fields`."""
    ttl: float
    timeout: float
    settle: float
    wait: float


class _ToolDecorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[_P, Coroutine[object, object, _R]], /
    ) -> Callable[_P, Coroutine[object, object, _R | str]]: ...
    @overload
    def __call__(self, fn: Callable[_P, _R], /) -> Callable[_P, _R | str]: ...


class Idem:
    """Guards functions. It starts `idem serve` at the first call, with these flags. Times are in seconds."""

    def __init__(
        self,
        *,
        store: str | None = None,
        journal: str | None = None,
        notify: str | None = None,
        name: str | None = None,
        lease: float | None = None,
        wait: float | None = None,
        timeout: float | None = None,
        settle: float | None = None,
        watch: float | None = None,
        journal_keep: str | None = None,
        seal_keys_file: str | os.PathLike[str] | None = None,
        seal: bool | None = None,
        allow_eviction: bool | None = None,
    ) -> None:
        self._supervisor = Supervisor({option: value for option, value in locals().items() if option != "self"})
        self._named: dict[str, str] = {}

    @overload
    def once(self, fn: _F, /) -> _F: ...
    @overload
    def once(self, /, **action: "Unpack[Action]") -> Callable[[_F], _F]: ...
    def once(self, fn: Callable[..., object] | None = None, /, **action: "Unpack[Action]") -> object:
        """Guard a function that a program calls. A retry gets the first value, or raises IdemError."""
        decorate = functools.partial(self._guard, action, tool=False)
        return decorate if fn is None else decorate(fn)

    @overload
    def tool(
        self, fn: Callable[_P, Coroutine[object, object, _R]], /
    ) -> Callable[_P, Coroutine[object, object, _R | str]]: ...
    @overload
    def tool(self, fn: Callable[_P, _R], /) -> Callable[_P, _R | str]: ...
    @overload
    def tool(self, /, **action: "Unpack[Action]") -> _ToolDecorator: ...
    def tool(self, fn: Callable[..., object] | None = None, /, **action: "Unpack[Action]") -> object:
        """Guard a function that a model calls. A retry gets a text that says what happened, and what to do."""
        decorate = functools.partial(self._guard, action, tool=True)
        return decorate if fn is None else decorate(fn)

    def downstream_key(self, step: str) -> str:
        """Inside a guarded function or its look-up, return an idempotency key for one of its calls to a vendor."""
        work = current_work.get(None)
        if work is None:
            raise RuntimeError("downstream_key works only inside a guarded function or its look-up")
        return hashlib.sha256((work.asked["key"] + step).encode()).hexdigest()[:32]

    def close(self) -> None:
        """End the child once no call is open. A program need not call this before it exits."""
        self._supervisor.close()

    def _default_name(self, fn: Callable[..., object]) -> str:
        name = getattr(fn, "__name__", "")
        place = f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', '')}"
        if not name.isidentifier():
            raise TypeError('give this function a name, as in name="refund"')
        if self._named.setdefault(name, place) != place:
            raise TypeError(f'{place} and {self._named[name]} would get each other\'s results: give one a name="…"')
        return name

    def _guard(self, action: Action, fn: Callable[..., object], *, tool: bool) -> Callable[..., object]:
        scope, lookup = action.get("scope"), action.get("lookup")
        is_async = inspect.iscoroutinefunction(fn)
        if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError("only a function that returns its result can be guarded: put this decorator below others")
        if unknown := action.keys() - Action.__annotations__.keys():
            raise TypeError(f"there is no option {', '.join(sorted(unknown))}")
        if inspect.iscoroutinefunction(scope) or (inspect.iscoroutinefunction(lookup) and not is_async):
            raise TypeError("scope must be a plain function, and so must the lookup of a plain function")
        if is_method(fn) and "scope" not in action:
            raise TypeError("a method needs a scope that names its object, or two would get each other's results")
        fields, ignore = action.get("fields", ()), action.get("ignore", ())
        if isinstance(fields, str) or isinstance(ignore, str):
            raise TypeError('fields and ignore must be lists, as in fields=["order"]')
        for option, helper in (("scope", scope), ("lookup", lookup)):
            if callable(helper):
                check_helper(fn, option, helper)
        options = {option: value for option, value in action.items() if option != "scope"}
        options |= {"name": action.get("name") or self._default_name(fn), "lookup": bool(lookup), "tool": tool}
        described = plain(options, "options", convert=True)
        # Not before the first call, when the names in its annotations are defined.
        parameters = functools.cache(lambda: Parameters(fn))

        def prepare(args: Sequence[object], kwargs: dict[str, object]) -> Call:
            # Rounded down, a prompt retry would seem to have been made before the answer to the first call.
            request: dict[str, object] = {"function": described, "at": math.ceil(time.time() * 1000)}
            arguments = Arguments(parameters(), args, kwargs)
            request["args"] = given = arguments.action(ignore)
            if lookup:
                named = {path.partition(".")[0] for path in fields}
                arguments.check_look_up(lookup, named or given.keys() - {*ignore, REPEAT_OF})
            if "scope" in action:
                request["scope"] = _scope_text(arguments.call_helper(scope) if callable(scope) else scope)
            look_up = functools.partial(arguments.call_helper, cast("Callable[..., object]", lookup))
            return Call(self._supervisor, request, lambda: arguments.call(fn), look_up)

        @functools.wraps(fn)
        def guarded(*args: object, **kwargs: object) -> object:
            return prepare(args, kwargs).perform()

        @functools.wraps(fn)
        async def guarded_async(*args: object, **kwargs: object) -> object:
            return await prepare(args, kwargs).perform_async()

        return guarded_async if is_async else guarded


def _scope_text(scope: object) -> str:
    """Anything but a text or an id is sent as the empty scope, which is refused: all callers would share "None"."""
    return str(scope) if isinstance(scope, str | int | uuid.UUID) and not isinstance(scope, bool) else ""
