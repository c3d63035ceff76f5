"""Options that would guard the wrong thing are refused before anything runs."""

import unittest

from idem_once import Idem


def refund(customer, order, note=""):
    raise AssertionError("it ran")


class OptionsTest(unittest.TestCase):
    def test_a_mistake_is_named(self):
        for message, action in (
            ("must be lists", {"fields": "order"}),
            ("name its parameters", {"fields": ["order"], "lookup": lambda order, cust: 1}),
            ("name its parameters", {"fields": ["order"], "scope": lambda order, user: user}),
            (r"search by \['order'\]", {"fields": ["order"], "lookup": lambda customer: 1}),
            (r"search by \['note'\]", {"lookup": lambda customer, order: 1}),
        ):
            with self.subTest(message), self.assertRaisesRegex(TypeError, message):
                Idem().once(**action)(refund)("C1", "O1")
