"""Which of a function's arguments are the action, and which are a framework's context."""

import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace

from ._json import plain

REPEAT_OF = "repeat_of"

_RECEIVERS = ("self", "cls")
_FRAMEWORKS = {"agents", "fastmcp", "langchain", "langchain_core", "langgraph", "mcp", "pydantic_ai"}
_CONTEXT_CLASSES = {
    "BaseCallbackManager",
    "BaseRunManager",
    "Context",
    "InjectedState",
    "InjectedStore",
    "InjectedToolCallId",
    "RunContext",
    "RunContextWrapper",
    "RunnableConfig",
    "Runtime",
    "ToolRuntime",
}


def _is_context_class(kind: type) -> bool:
    return any(
        base.__name__ in _CONTEXT_CLASSES and base.__module__.partition(".")[0] in _FRAMEWORKS for base in kind.__mro__
    )


def _marks_context(annotation: object) -> bool:
    """Look through Annotated, Optional and generics. One field of a graph's state is an argument like any other."""
    origin = typing.get_origin(annotation) or annotation
    kind = origin if isinstance(origin, type) else type(origin)
    if _is_context_class(kind) and not isinstance(getattr(annotation, "field", None), str):
        return True
    return any(map(_marks_context, typing.get_args(annotation)))


def _annotated_as_context(fn: Callable[..., object], signature: inspect.Signature) -> Iterator[str]:
    names = getattr(inspect.unwrap(fn), "__globals__", {})
    for name, parameter in signature.parameters.items():
        # One at a time, since another may name what is imported only for a type checker.
        holder = SimpleNamespace(__annotations__={name: parameter.annotation})
        try:
            annotation = typing.get_type_hints(holder, names, include_extras=True)[name]
        except Exception:  # an annotation can be any expression
            continue
        if _marks_context(annotation):
            yield name


def is_method(fn: Callable[..., object]) -> bool:
    return inspect.ismethod(fn) or next(iter(inspect.signature(fn).parameters), None) in _RECEIVERS


class Parameters:
    """A function's parameters, read once."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.signature = inspect.signature(fn)
        self.context = {*_RECEIVERS, *_annotated_as_context(fn, self.signature)}

    def is_context(self, name: str, value: object) -> bool:
        named_so = name == "ctx" and not isinstance(value, str | int | float)
        return name in self.context or named_so or _is_context_class(type(value))


def _names(fn: Callable[..., object]) -> list[str] | None:
    """Return the parameters of a function, or None if it takes any."""
    parameters = inspect.signature(fn).parameters.values()
    return (
        None if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters) else [p.name for p in parameters]
    )


def check_helper(fn: Callable[..., object], option: str, helper: Callable[..., object]) -> None:
    """Refuse a scope or a look-up that would be given one argument under another's name."""
    names, wanted = _names(fn), _names(helper)
    if names is None or wanted is None or set(wanted) <= set(names):
        return
    if any(name in names and names.index(name) != i for i, name in enumerate(wanted)):
        raise TypeError(f"{option} takes {wanted}: name its parameters as the function does, {names}")


class Arguments:
    """The arguments of one call, by name, however they were given."""

    def __init__(self, parameters: Parameters, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._parameters = parameters
        kwargs = dict(kwargs)
        self._repeat_of = None if REPEAT_OF in parameters.signature.parameters else kwargs.pop(REPEAT_OF, None)
        self._bound = parameters.signature.bind(*args, **kwargs)
        self._bound.apply_defaults()

    def action(self, ignore: Sequence[str]) -> dict[str, object]:
        """Return those that tell calls apart, as JSON's types."""
        action: dict[str, object] = {}
        for name, value in self._by_name().items():
            declared = self._parameters.signature.parameters.get(name)
            is_default = declared is not None and value is declared.default
            # A default of None is the same as no argument in another language.
            if (is_default and value is None) or self._parameters.is_context(name, value):
                continue
            try:
                action[name] = plain(value, name, convert=True)
            except TypeError as error:
                if name not in ignore and not is_default:  # such a default is a marker for "not given"
                    advice = f'If it does not tell calls apart, add ignore=["{name}"]'
                    raise TypeError(f"the function did not run, as its argument {error}. {advice}") from None
        if self._repeat_of is not None:
            action[REPEAT_OF] = str(self._repeat_of)
        return action

    def check_look_up(self, lookup: Callable[..., object], telling: Iterable[str]) -> None:
        """Refuse a look-up that leaves out an argument that tells actions apart: it could find another one."""
        wanted = _names(lookup)
        # One that takes none can go by the downstream key.
        if wanted and set(wanted) <= self._by_name().keys() and (missing := set(telling) - set(wanted)):
            raise TypeError(f"the function did not run, as its lookup must also search by {sorted(missing)}")

    def call(self, fn: Callable[..., object]) -> object:
        return fn(*self._bound.args, **self._bound.kwargs)

    def call_helper(self, helper: Callable[..., object], changed: Mapping[str, object] | None = None) -> object:
        """Call a scope or a look-up, which may name just the arguments that it needs."""
        bound = self._with(changed or {})
        wanted = inspect.signature(helper).parameters.values()
        by_name = self._by_name(bound)
        if all(p.name in by_name and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in wanted):
            return helper(**{p.name: by_name[p.name] for p in wanted})
        if any(p.kind is p.VAR_KEYWORD for p in wanted) and not any(p.kind is p.VAR_POSITIONAL for p in wanted):
            return helper(**by_name)
        return helper(*bound.args, **bound.kwargs)

    def _by_name(self, bound: inspect.BoundArguments | None = None) -> dict[str, object]:
        by_name: dict[str, object] = {}
        for name, value in (bound or self._bound).arguments.items():
            is_rest = self._parameters.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            by_name.update(value if is_rest else {name: value})
        return by_name

    def _with(self, changed: Mapping[str, object]) -> inspect.BoundArguments:
        declared = self._parameters.signature.parameters
        arguments = self._bound.arguments.copy()
        rest = next((p.name for p in declared.values() if p.kind is p.VAR_KEYWORD), None)
        for name, value in changed.items():
            if name in declared and name != rest:
                arguments[name] = value
            elif rest:
                arguments[rest] = {**arguments[rest], name: value}
        return inspect.BoundArguments(self._parameters.signature, arguments)
