"""For mypy, which fails if a guarded function loses its types. It also fails on an ignore that is not needed."""

from typing_extensions import assert_type

from idem_once import Idem

idem = Idem()


def refund(order: str, *, cents: int = 0) -> list[int]:
    return [cents]


async def refund_async(order: str) -> list[int]:
    return []


async def results_keep_their_types() -> None:
    assert_type(idem.once(refund)("A", cents=1), list[int])
    assert_type(idem.once(fields=["order"])(refund)(order="A"), list[int])
    assert_type(await idem.once(ttl=60)(refund_async)("A"), list[int])


async def a_tool_may_also_return_the_guards_text() -> None:
    assert_type(idem.tool(refund)("A"), list[int] | str)
    assert_type(idem.tool(fields=["order"])(refund)("A"), list[int] | str)
    assert_type(await idem.tool(refund_async)("A"), list[int] | str)
    assert_type(await idem.tool(ttl=60)(refund_async)("A"), list[int] | str)


def mistakes_are_found() -> None:
    idem.once(refund)(7)  # type: ignore[arg-type]
    idem.tool(ttl=60)(refund)("A", dollars=1)  # type: ignore[call-arg]
    idem.once(feilds=["order"])  # type: ignore[call-overload]
