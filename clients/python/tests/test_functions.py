"""What a guarded function keeps, and which of its calls are the same."""

import dataclasses
import datetime
import decimal
import inspect
import math
import typing

from support import Case

from idem_once import NotDone

# The client knows a framework's classes by their names and their package.
RunnableConfig = type("RunnableConfig", (dict,), {"__module__": "langchain_core.runnables"})
RunContextWrapper = type("RunContextWrapper", (), {"__module__": "agents.run_context"})


class Functions(Case):
    def test_the_signature_and_the_docstring_are_kept(self):
        def refund(order: str, /, cents: "int" = 5, *, note: str | None = None) -> dict:
            """Refund an order."""

        async def send(to: str) -> str:
            """Send an email."""

        views = inspect.signature, inspect.getdoc, inspect.iscoroutinefunction, typing.get_type_hints
        for fn in refund, send:
            for guarded in self.idem.once(fn), self.idem.tool(ttl=60)(fn):
                self.assertEqual([view(guarded) for view in views], [view(fn) for view in views])
                self.assertEqual(guarded.__name__, fn.__name__)

    def test_positional_keyword_and_default_arguments_are_the_same_call(self):
        @self.idem.once
        def refund(order, cents=5, tags=("a",), note=None, **more):
            return self.pay([order, cents])

        refund("A")
        refund("A", 5, ["a"], None)
        refund(cents=5, order="A")
        refund("A", 6)
        refund("A", reason=1)
        self.assertEqual(self.effects, [["A", 5], ["A", 6], ["A", 5]])

    def test_context_is_not_part_of_the_action(self):
        @self.idem.once
        def refund(order: "only a type checker knows", config: "RunnableConfig | None", wrapper, ctx):  # noqa: F722
            return self.pay(order)

        for step in range(2):
            refund("A", {"step": step}, RunContextWrapper(), object())
        self.assertEqual(self.effects, ["A"])

    def test_an_argument_that_is_only_named_like_context_counts(self):
        @self.idem.once
        def deploy(config, ctx):
            return self.pay(ctx)

        for config, ctx in ({"n": 1}, "test"), ({"n": 2}, "test"), ({"n": 2}, "live"):
            deploy(config, ctx)
        self.assertEqual(self.effects, ["test", "test", "live"])

    def test_two_objects_do_not_share_a_methods_results(self):
        class Account:
            def __init__(self, owner):
                self.owner = owner

            def unscoped(self): ...

            @self.idem.once(scope=lambda self: self.owner)
            def withdraw(self, cents):
                return self.owner

        self.assertEqual([Account(owner).withdraw(5) for owner in ("ann", "bob")], ["ann", "bob"])
        for method in Account.unscoped, Account("ann").unscoped:
            self.assertRaisesRegex(TypeError, "needs a scope", self.idem.once, method)

    def test_richer_arguments_tell_calls_apart(self):
        @dataclasses.dataclass
        class Invoice:
            due: datetime.date
            total: decimal.Decimal

        pay = self.guarded_pay()
        for day in 1, 1, 2:
            pay(Invoice(datetime.date(2030, 1, day), decimal.Decimal("1.10")))
        self.assertEqual([invoice.due.day for invoice in self.effects], [1, 2])

    def test_an_argument_that_is_no_data_stops_the_call_unless_it_is_ignored(self):
        def refund(order, bank):
            return self.pay(order)

        self.assertRaisesRegex(TypeError, r'ignore=\["bank"\]', self.idem.once(refund), "A", object())
        self.assertEqual(self.effects, [])
        self.assertEqual(self.idem.once(ignore=["bank"])(refund)("A", object()), "paid A")

    def test_a_missing_scope_stops_the_call(self):
        for scope in None, "", lambda: None:
            with self.assert_refused("scope_missing"):
                self.guarded_pay(scope=scope)("A")
        self.assertEqual(self.effects, [])

    def test_mistakes_in_the_settings_are_named(self):
        def refund(order): ...

        def stream(order):
            yield

        self.assertRaisesRegex(TypeError, "no option feilds", self.idem.once(feilds=["order"]), refund)
        self.assertRaisesRegex(TypeError, "options.ttl is inf", self.idem.once(ttl=math.inf), refund)
        self.assertRaisesRegex(TypeError, "returns its result", self.idem.once, stream)
        self.assertRaisesRegex(TypeError, "give this function a name", self.idem.once, lambda: 1)
        with self.assert_refused("bad_message") as caught:
            self.guarded_pay(ttl=-1)("A")
        self.assertIn("ttl is -1", caught.exception.message)

    def test_repeat_of_repeats_once(self):
        pay = self.guarded_pay()
        pay("Ann@example.com")
        with self.assert_refused("request_mismatch") as caught:
            pay("ann@example.com")
        for _ in range(2):
            pay("ann@example.com", repeat_of=caught.exception.id)
        self.assertEqual(self.effects, ["Ann@example.com", "ann@example.com"])

    def test_an_inner_functions_refusal_does_not_free_the_outer_key(self):
        @self.idem.once
        def notify(order):
            raise NotDone

        @self.idem.once
        def refund(order):
            self.pay(order)
            notify(order)

        self.assertRaises(NotDone, refund, "A")
        with self.assert_refused("outcome_unknown"):
            refund("A")
        self.assertEqual(self.effects, ["A"])

    def test_a_look_up_that_fails_or_is_empty_lets_nothing_run(self):
        for order, lookup in ("A", lambda: 1 / 0), ("B", lambda: None):

            @self.idem.once(lookup=lookup)
            def refund(order):
                self.pay(order)
                raise TimeoutError

            self.assertRaises(TimeoutError, refund, order)
            with self.assert_refused("outcome_unknown"):
                refund(order)
        self.assertEqual(self.effects, ["A", "B"])
