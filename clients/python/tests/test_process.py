"""The program's life and the child's: exits, signals, forks and failures to start."""

import asyncio
import gc
import os
import pathlib
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from support import PATIENCE, Case, kill_child, posix_only, process_of

from idem_once import Idem


@posix_only
class Program(Case):
    def test_an_idle_program_and_its_child_end(self):
        program = self.start("""
            import atexit
            pay = idem.once(name="pay")(lambda order: "first")
            print(pay("A"))
            atexit.register(lambda: print(pay("B")))
        """)
        self.assertEqual(program.communicate(timeout=PATIENCE), ("first\nfirst\n", ""))
        self.assertEqual(self.guarded_pay()("A"), "first")

    def test_a_call_that_outlasts_ctrl_c_is_saved_by_the_same_child(self):
        program = self.start("""
            signal.signal(signal.SIGINT, lambda *_: None)
            @idem.once
            def pay(order):
                os.killpg(0, signal.SIGINT)
                os.killpg(0, signal.SIGINT)
                return "first"
            child = idem._supervisor.child()
            print(pay("A"), pay("B"), child is idem._supervisor.child())
        """)
        self.assertEqual(self.output_of(program), "first first True\n")
        self.assertEqual(self.guarded_pay()("A"), "first")

    def test_ctrl_c_in_a_function_leaves_it_unknown_and_the_program_usable(self):
        for define, call in ("def", "pay('A')"), ("async def", "asyncio.run(pay('B'))"):
            program = self.start(f"""
                # With a handler of its own, asyncio.run leaves Ctrl-C alone in every version.
                signal.signal(signal.SIGINT, lambda *args: signal.default_int_handler(*args))
                @idem.once(wait={PATIENCE})
                {define} pay(order):
                    os.killpg(0, signal.SIGINT)
                    while True: pass
                for _ in range(2):
                    try: {call}
                    except KeyboardInterrupt: print("interrupted")
                    except IdemError as error: print(error.code)
            """)
            self.assertEqual(self.output_of(program), "interrupted\noutcome_unknown\n")

    def test_ctrl_c_just_after_a_function_loses_no_result(self):
        program = self.start("""
            from idem_once._child import Child
            send = Child.send
            def interrupted_once(*_):
                Child.send = send
                raise KeyboardInterrupt
            Child.send = interrupted_once
            try: idem.once(name="pay")(lambda order: "x" * 1_000_000)("A")
            except KeyboardInterrupt: sys.exit(130)
        """)
        self.output_of(program, 130)
        self.assertEqual(len(self.guarded_pay()("A")), 1_000_000)

    def test_threads_get_their_own_results_and_outlast_the_one_that_started_the_child(self):
        pay = self.guarded_pay()
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(process_of, self.idem).result()
        orders = [n % 25 for n in range(100)]
        with ThreadPoolExecutor(16) as pool:
            self.assertEqual(list(pool.map(pay, orders)), [f"paid {order}" for order in orders])
        self.assertEqual(sorted(self.effects), list(range(25)))
        self.assertIs(process_of(self.idem), first)

    def test_workers_of_multiprocessing_share_the_records(self):
        script = pathlib.Path(self.state, "workers.py")
        script.write_text(f"""if True:
            import multiprocessing, os
            from idem_once import Idem
            @Idem(wait={PATIENCE}).once
            def pay(order):
                os.write(1, b"effect ")
                return order
            if __name__ == "__main__":
                pay(0)
                for method in "fork", "spawn":
                    pool = multiprocessing.get_context(method).Pool(2)
                    assert pool.map(pay, [0, 1, 1, 2, 2], 1) == [0, 1, 1, 2, 2]
                    pool.close()
                    pool.join()
                assert pay(2) == 2
        """)
        program = self.start(f"os.execv(sys.executable, [sys.executable, {str(script)!r}])")
        self.assertEqual(self.output_of(program), "effect " * 3)

    def test_a_forked_process_does_not_hide_its_parents_death(self):
        program = self.start("""
            @idem.once
            def pay(order):
                if os.fork():
                    os.kill(os.getpid(), signal.SIGKILL)
                os.close(2)
                sys.stdin.read()
                os._exit(0)
            pay("A")
        """)
        program.stderr.read()  # until `idem serve` has ended, while the forked process lives
        with self.assert_refused("outcome_unknown"):
            self.guarded_pay(wait=0)("A")

    def test_a_process_that_is_forked_in_a_function_can_return_from_it(self):
        program = self.start("""
            @idem.once
            def pay(order):
                if os.fork():
                    os.wait()
                    return "parent"
                return "forked"
            print(pay("A"))
        """)
        self.assertEqual(self.output_of(program), "forked\nparent\n")
        self.assertEqual(self.guarded_pay()("A"), "parent")


@posix_only
class Child(Case):
    def test_it_starts_at_the_first_call(self):
        with mock.patch("subprocess.Popen") as popen:
            self.guarded_pay(self.new_idem())
        popen.assert_not_called()

    def test_it_ends_when_its_idem_is_collected(self):
        process = process_of(Idem())
        gc.collect()
        self.assertEqual(process.wait(PATIENCE), 0)

    def test_it_is_started_again_if_it_dies_while_idle(self):
        pay = self.guarded_pay()
        pay("A")
        kill_child(self.idem)
        self.assertEqual([pay("A"), pay("B")], ["paid A", "paid B"])
        self.assertEqual(self.effects, ["A", "B"])

    def test_a_result_is_handed_in_if_it_dies_mid_call(self):
        def pay(order):
            kill_child(self.idem)
            return self.pay(order)

        async def pay_async(order):
            return pay(order)

        self.assertEqual(self.idem.once(pay)("A"), "paid A")
        self.assertEqual(asyncio.run(self.idem.once(name="pay")(pay_async)("B")), "paid B")
        elsewhere = self.guarded_pay(self.new_idem(), wait=0)
        self.assertEqual([elsewhere("A"), elsewhere("B")], ["paid A", "paid B"])
        self.assertEqual(self.effects, ["A", "B"])

    def test_a_result_reaches_its_caller_even_if_no_child_takes_it(self):
        @self.idem.once
        def pay(order):
            kill_child(self.idem)
            os.environ["IDEM_BIN"] = os.path.join(self.state, "missing")
            return self.pay(order)

        self.assertEqual(pay("A"), "paid A")

    def assert_cannot_start(self, idem, reason):
        with self.assert_refused("guard_unavailable") as caught:
            self.guarded_pay(idem)("A")
        self.assertIn(reason, caught.exception.message)
        self.assertEqual(self.effects, [])

    def test_if_it_cannot_start_nothing_runs_and_the_error_says_why(self):
        self.assert_cannot_start(self.new_idem(lease=-1), "Lease is -1s")
        binary = pathlib.Path(self.state, "other")
        with mock.patch.dict(os.environ, IDEM_BIN=str(binary)):
            self.assert_cannot_start(self.idem, f"No such file or directory: '{binary}'")
            for source, reason in [
                ("raise SystemExit(3)", "status 3"),
                ("print('hello')", "cannot be understood"),
                ("""print('{"type":"ready","protocol":2}')""", "protocol 2"),
            ]:
                binary.write_text(f"#!{sys.executable}\n{source}\n")
                binary.chmod(0o700)
                self.assert_cannot_start(self.idem, reason)
        self.assertEqual(self.guarded_pay()("A"), "paid A")

    def test_its_death_does_not_kill_a_program_that_sigpipe_would(self):
        program = self.start("""
            import threading
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            @idem.once
            def pay(order):
                child = idem._supervisor.child()._process
                child.send_signal(signal.SIGSTOP)
                threading.Timer(0.1, child.kill).start()  # most likely while the result fills the pipe
                return "x" * 1_000_000
            print(len(pay("A")), len(pay("A")))
        """)
        self.assertEqual(self.output_of(program), "1000000 1000000\n")

    def test_a_stores_address_is_not_in_its_command_line(self):
        store = pathlib.Path(self.state, "secret.db")
        idem = self.new_idem(store=f"sqlite:{store}")
        self.guarded_pay(idem)("A")
        self.assertTrue(store.exists())
        self.assertNotIn("secret", " ".join(process_of(idem).args))
