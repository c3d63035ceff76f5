"""The scenarios that each framework must pass, with a model that follows a script."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from unittest import mock

from idem_once import Idem, NotDone

PATIENCE = 120  # seconds; only a test that fails waits so long

FIRST = {"order": "A", "note": "The parcel arrived damaged, so we refund it."}
REWORDED = {"order": "A", "note": "We are refunding this since it came broken."}
INTENT = {"fields": ["order"], "ignore": ["note"]}


def next_calls(turns, results):
    """Take the script's next turn: the arguments of its calls, or a function from the results so far to those."""
    turn = turns.pop(0) if turns else []
    return turn(results) if callable(turn) else turn


class Scenarios:
    """A framework's test case adds two methods.

    `refund_tool(body, **action)` guards a tool that calls `body(order)`, with the task as its scope.
    `converse(tool, *turns, task)` runs an agent, and returns the results that its model has read.
    """

    def setUp(self):
        state = tempfile.TemporaryDirectory()
        self.addCleanup(state.cleanup)
        environment = mock.patch.dict(os.environ, XDG_STATE_HOME=state.name)
        environment.start()
        self.addCleanup(environment.stop)
        self.idem = Idem(wait=PATIENCE, watch=0)
        self.addCleanup(self.idem.close)
        self.effects = []

    def pay(self, order):
        self.effects.append(order)
        return f"paid {order}"

    def pay_and_time_out(self, order):
        self.pay(order)
        raise TimeoutError("the bank did not answer")

    def test_a_timeout_and_a_reworded_retry(self):
        results = self.converse(self.refund_tool(self.pay_and_time_out, **INTENT), [FIRST], [REWORDED])
        self.assertIn("did not answer", results[0])
        self.assertIn("it may have happened", results[1])
        self.assertEqual(self.effects, ["A"])

    def test_a_timeout_and_a_reworded_retry_with_no_fields(self):
        results = self.converse(self.refund_tool(self.pay_and_time_out), [FIRST], [REWORDED])
        self.assertIn("may be a retry", results[1])
        self.assertEqual(self.effects, ["A"])

    def test_parallel_equal_calls(self):
        results = self.converse(self.refund_tool(self.pay), [FIRST] * 3)
        self.assertEqual(["paid A" in result for result in results], [True] * 3)
        self.assertEqual(results.count("paid A"), 1)
        self.assertEqual(self.effects, ["A"])

    def die_mid_call(self):
        def pay_and_die(order):
            print(order, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
            threading.Event().wait()

        self.idem = Idem()
        self.converse(self.refund_tool(pay_and_die, **INTENT), [FIRST])

    def test_kill_9_mid_call_and_a_look_up(self):
        module, case = type(self).__module__, type(self).__name__
        source = f"import sys; sys.path[:0] = {sys.path!r}; import {module}; {module}.{case}().die_mid_call()"
        # The program's `idem serve` shares its standard error, so this waits for both.
        died = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=PATIENCE)
        self.assertEqual(died.returncode, -signal.SIGKILL, died.stderr)
        self.effects += died.stdout.split()

        def find_refund(order):
            if order not in self.effects:
                raise NotDone
            return f"found {order}"

        results = self.converse(self.refund_tool(self.pay, lookup=find_refund, **INTENT), [REWORDED])
        self.assertIn("found A", results[0])
        self.assertEqual(self.effects, ["A"])

    def test_a_refusal_and_then_a_retry(self):
        refusals = [NotDone("the bank is closed")]

        def pay_if_open(order):
            if refusals:
                raise refusals.pop()
            return self.pay(order)

        results = self.converse(self.refund_tool(pay_if_open, **INTENT), [FIRST], [FIRST], [FIRST])
        self.assertIn("the bank is closed", results[0])
        self.assertEqual(results[1], "paid A")
        self.assertIn("not repeated", results[2])
        self.assertEqual(self.effects, ["A"])

    def test_the_same_action_in_a_later_task(self):
        refund = self.refund_tool(self.pay, **INTENT)
        for task in "monday", "tuesday":
            results = self.converse(refund, [FIRST], [FIRST], task=task)
            self.assertEqual(results[0], "paid A")
            self.assertIn("not repeated", results[1])
        self.assertEqual(self.effects, ["A", "A"])

    def test_a_question_is_answered_with_repeat_of(self):
        def answer(results):
            return [{**FIRST, "repeat_of": re.search(r'"repeat_of": "(\w+)"', results[1])[1]}]

        results = self.converse(self.refund_tool(self.pay, repeats="ask"), [FIRST], [FIRST], answer, answer)
        self.assertIn("Not run again", results[1])
        self.assertEqual(results[2], "paid A")
        self.assertIn("Not run again", results[3])
        self.assertEqual(self.effects, ["A", "A"])
