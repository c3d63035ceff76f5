"""The ways in which an action comes twice, for plain functions and for async ones."""

import asyncio
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from support import PATIENCE, Case, posix_only

from idem_once import NotDone

FIRST, REWORDED = "The parcel arrived damaged, so we refund it.", "We are refunding this since it came broken."


class Plain(Case):
    define, call = "def", "refund('A', 'first')"

    def guard(self, decorator):
        return decorator

    def test_a_timeout_and_a_reworded_retry(self):
        @self.guard(self.idem.once(fields=["order"], ignore=["note"]))
        def refund(order, note):
            self.pay(order)
            raise TimeoutError

        self.assertRaises(TimeoutError, refund, "A", FIRST)
        with self.assert_refused("outcome_unknown"):
            refund("A", REWORDED)
        self.assertEqual(self.effects, ["A"])

    def test_a_timeout_and_a_reworded_retry_with_no_settings(self):
        @self.guard(self.idem.tool)
        def refund(order, note):
            self.pay(order)
            raise TimeoutError

        orders = [f"order-{n}" for n in range(10)]  # some retries come within the millisecond of the answer
        for order in orders:
            self.assertRaises(TimeoutError, refund, order, FIRST)
            self.assertIn("may be a retry", refund(order, REWORDED))
        self.assertEqual(self.effects, orders)

    def test_parallel_equal_calls(self):
        began, others_answered = threading.Event(), threading.Event()

        def refund(order):
            began.set()
            others_answered.wait(PATIENCE)
            return self.pay(order)

        patient, impatient = self.guard(self.idem.once)(refund), self.guard(self.idem.once(wait=0))(refund)
        with ThreadPoolExecutor(8) as pool:
            results = pool.map(patient, ["A"] * 8)
            began.wait(PATIENCE)
            try:
                with self.assert_refused("in_progress") as caught:
                    impatient("A")
            finally:
                others_answered.set()
        self.assertGreater(caught.exception.retry_after, 0)
        self.assertEqual(list(results), ["paid A"] * 8)
        self.assertEqual(self.effects, ["A"])

    @posix_only
    def test_kill_9_mid_call_and_a_look_up(self):
        program = self.start(f"""
            @idem.once(fields=["order"], ignore=["note"])
            {self.define} refund(order, note):
                print(idem.downstream_key("bank"))
                os.kill(os.getpid(), signal.SIGKILL)
            {self.call}
        """)
        self.effects += self.output_of(program, -signal.SIGKILL).split()

        def find_refund(order, note):
            return {"note": note, "found": self.idem.downstream_key("bank") in self.effects}

        @self.guard(self.idem.once(fields=["order"], ignore=["note"], lookup=find_refund, wait=0))
        def refund(order, note):
            return self.pay(order)

        for _ in range(2):
            self.assertEqual(refund("A", "second"), {"note": "first", "found": True})
        self.assertEqual(len(self.effects), 1)

    def test_a_refusal_and_then_a_retry(self):
        refusals = [NotDone("the bank is closed")]

        @self.guard(self.idem.once(fields=["order"]))
        def refund(order):
            if refusals:
                raise refusals.pop()
            return self.pay(order)

        self.assertRaisesRegex(NotDone, "closed", refund, "A")
        self.assertEqual([refund("A"), refund("A")], ["paid A"] * 2)
        self.assertEqual(self.effects, ["A"])

    def test_the_same_action_in_a_later_task(self):
        @self.guard(self.idem.once(fields=["order"], scope=lambda ctx: ctx["task"]))
        def refund(order, ctx):
            return self.pay(f"{order} in {ctx['task']}")

        results = [refund("A", {"task": task, "step": step}) for step, task in enumerate([1, 1, 2, 2])]
        self.assertEqual(results, ["paid A in 1"] * 2 + ["paid A in 2"] * 2)
        self.assertEqual(len(self.effects), 2)


class Async(Plain):
    define, call = "async def", "asyncio.run(refund('A', 'first'))"

    def guard(self, decorator):
        def decorate(fn):
            @decorator
            @functools.wraps(fn)
            async def guarded(*args):
                await asyncio.sleep(0)
                return fn(*args)

            return lambda *args: asyncio.run(guarded(*args))

        return decorate
