"""A replay is the first result, or the result is refused."""

import collections
import datetime
import enum
import json
import math
import random

from support import Case

from idem_once._json import plain

KEPT = [None, True, False, 0, -1, 2**53 + 1, -(10**40), 1.0, -0.0, 0.1, 1e300, 5e-324]
KEPT += ["", "é😀", "\x00\n\u2028", '"\\<', "\udc80"]
CHANGED = [math.nan, -math.inf, (1,), {1}, b"x", {1: 2}, 10**4300, "\ud83d\ude00", {"\ud83d\ude00": 1}]
CHANGED += [datetime.date(2030, 1, 1), enum.IntEnum("Level", "LOW").LOW, collections.OrderedDict(a=1), object()]


def random_value(rng, leaf, depth=4):
    kind = rng.randrange(3) if depth else 0
    if kind == 0:
        return leaf()
    items = [random_value(rng, leaf, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 1 else {chr(rng.randrange(0x3000)) + str(i): item for i, item in enumerate(items)}


class Values(Case):
    def test_a_value_is_accepted_only_if_json_keeps_it(self):
        rng, flaws, refused = random.Random(1), [], 0

        def leaf():
            if rng.random() < 0.9:
                return rng.choice(KEPT)
            flaws.append(rng.choice(CHANGED))
            return flaws[-1]

        for _ in range(2000):
            flaws.clear()
            value = random_value(rng, leaf)
            if flaws:
                self.assertRaisesRegex(TypeError, "JSON cannot keep", plain, value, "it", convert=False)
                refused += 1
            else:
                self.assertEqual(repr(json.loads(json.dumps(plain(value, "it", convert=False)))), repr(value))
        self.assertTrue(200 < refused < 1800, refused)

    def test_a_replay_has_the_same_types_and_order(self):
        rng = random.Random(2)
        values = [*KEPT, "x" * 300_000, *(random_value(rng, lambda: rng.choice(KEPT)) for _ in range(50))]

        @self.idem.once
        def fetch(n):
            self.pay(n)
            return values[n]

        for n, value in enumerate(values):
            self.assertIs(fetch(n), value)
            self.assertEqual(repr(fetch(n)), repr(value))
        self.assertEqual(len(self.effects), len(values))

    def test_large_integers_tell_calls_apart(self):
        pay = self.guarded_pay(fields=["order"])
        for order in 2**64, 2**64 + 1, 2**64:
            pay(order)
        self.assertEqual(self.effects, [2**64, 2**64 + 1])

    def test_a_result_that_json_would_change_is_refused_and_not_run_again(self):
        circular = []
        circular.append(circular)
        values = [*CHANGED, circular]

        @self.idem.once
        def fetch(n):
            self.pay(n)
            return {"items": [values[n]]}

        for n in range(len(values)):
            with self.assert_refused("response_not_kept") as caught:
                fetch(n)
            self.assertIn("the result.items[0]", caught.exception.message)
            with self.assert_refused("response_not_kept"):
                fetch(n)
        self.assertEqual(len(self.effects), len(values))

    def test_a_result_too_large_to_keep_reaches_its_first_caller(self):
        @self.idem.once
        def fetch():
            self.pay("A")
            return "x" * (17 << 20)

        self.assertEqual(len(fetch()), 17 << 20)
        with self.assert_refused("response_not_kept"):
            fetch()
        self.assertEqual(self.effects, ["A"])
