"""What the tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import unittest
from unittest import mock

from idem_once import Idem, IdemError

PATIENCE = 120  # seconds; only a test that fails waits so long

posix_only = unittest.skipUnless(os.name == "posix", "needs fork and signals")


class Case(unittest.TestCase):
    """Each test has a default store of its own."""

    def setUp(self):
        state = tempfile.TemporaryDirectory()
        self.addCleanup(state.cleanup)
        self.state = state.name
        environment = mock.patch.dict(os.environ, XDG_STATE_HOME=self.state)
        environment.start()
        self.addCleanup(environment.stop)
        self.idem = self.new_idem()
        self.effects = []

    def new_idem(self, **options):
        idem = Idem(**{"wait": PATIENCE, "watch": 0, **options})
        self.addCleanup(idem.close)
        return idem

    def pay(self, order):
        self.effects.append(order)
        return f"paid {order}"

    def guarded_pay(self, idem=None, **action):
        return (idem or self.idem).once(name="pay", **action)(lambda order: self.pay(order))

    @contextlib.contextmanager
    def assert_refused(self, code):
        with self.assertRaises(IdemError) as caught:
            yield caught
        self.assertEqual(caught.exception.code, code, caught.exception)

    def start(self, source):
        """Start a program in a process group of its own. Its `idem serve` shares its standard error."""
        preamble = "import asyncio, os, signal, sys\nfrom idem_once import *\nidem = Idem()\n"
        command = [sys.executable, "-u", "-c", preamble + textwrap.dedent(source)]
        pipe = subprocess.PIPE
        program = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True)
        self.addCleanup(program.__exit__, None, None, None)
        self.addCleanup(program.kill)
        return program

    def output_of(self, program, status=0):
        """Wait until the program and its `idem serve` have both ended."""
        output, errors = program.communicate(timeout=PATIENCE)
        self.assertEqual(program.returncode, status, errors)
        return output


def process_of(idem):
    return idem._supervisor.child()._process


def kill_child(idem):
    process = process_of(idem)
    process.send_signal(signal.SIGKILL)
    process.wait()
