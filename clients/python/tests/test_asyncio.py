"""Cancellation, and an event loop that is blocked or ends."""

import asyncio
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

from support import Case

from idem_once import IdemError, NotDone


class Asyncio(Case, unittest.IsolatedAsyncioTestCase):
    def held_refund(self, decorator):
        """Return a function that has its effect once it is released."""
        self.began, self.release = asyncio.Event(), asyncio.Event()

        @decorator
        async def refund(order, note=""):
            self.began.set()
            await self.release.wait()
            return self.pay(order)

        return refund

    async def cancel(self, task):
        task.cancel()
        with self.assertRaises(asyncio.CancelledError):
            await task

    async def test_tasks_get_their_own_results_and_keys(self):
        @self.idem.once
        async def refund(order):
            await asyncio.sleep(0)
            self.pay(order)
            return [order, self.idem.downstream_key("bank")]

        results = await asyncio.gather(*(refund(n % 20) for n in range(60)))
        self.assertEqual([order for order, _ in results], [n % 20 for n in range(60)])
        self.assertEqual(len({key for _, key in results}), 20)
        self.assertEqual(len(self.effects), 20)

    async def test_cancelling_ends_only_the_waiting(self):
        refund = self.held_refund(self.idem.once(fields=["order"], ignore=["note"]))
        first = asyncio.create_task(refund("A", "first"))
        await self.began.wait()
        await self.cancel(first)
        self.release.set()
        self.assertEqual(await refund("A", "second"), "paid A")
        self.assertEqual(self.effects, ["A"])

    async def test_the_answer_to_a_cancelled_call_does_not_count_as_seen(self):
        refund = self.held_refund(self.idem.tool)
        first = asyncio.create_task(refund("A", "The parcel arrived damaged, so we refund it."))
        await self.began.wait()
        await self.cancel(first)
        self.release.set()
        self.assertIn("may be a retry", await refund("A", "We are refunding this since it came broken."))
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        self.assertEqual(self.effects, ["A"])

    async def test_a_call_that_is_cancelled_before_it_runs_leaves_the_key_free(self):
        refund = self.held_refund(self.idem.once)
        self.release.set()
        first = asyncio.create_task(refund("A"))
        await asyncio.sleep(0)  # it has been made, and has had no turn in which to run
        await self.cancel(first)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        self.assertEqual(self.effects, [])
        self.assertEqual(await refund("A"), "paid A")

    async def test_a_look_up_may_be_async_and_its_not_done_counts(self):
        async def find_refund(order):
            raise NotDone

        @self.idem.once(lookup=find_refund, wait=0)
        async def refund(order):
            raise TimeoutError

        with self.assertRaises(TimeoutError):
            await refund("A")
        with self.assert_refused("in_progress"):  # the lost attempt may still land
            await refund("A")

    async def test_a_blocked_loop_loses_no_result_and_holds_up_no_thread(self):
        lease = 0.3
        idem = self.new_idem(lease=lease)
        rival = self.guarded_pay(idem, wait=0)

        @idem.once
        async def pay(order):
            time.sleep(2 * lease)
            with ThreadPoolExecutor() as pool:
                self.assertIsInstance(pool.submit(rival, order).exception(), IdemError)
            return self.pay(order)

        self.assertEqual([await pay("A"), rival("A")], ["paid A"] * 2)
        self.assertEqual(self.effects, ["A"])

    async def test_close_lets_an_open_call_end(self):
        refund = self.held_refund(self.idem.once)
        first = asyncio.create_task(refund("A"))
        await self.began.wait()
        child = self.idem._supervisor.child()
        self.idem.close()
        self.release.set()
        self.assertEqual(await first, "paid A")
        self.assertEqual(child._process.wait(), 0)
        self.assertEqual(await refund("A"), "paid A")
        self.assertEqual(self.effects, ["A"])

    def test_a_function_that_its_loop_cuts_off_is_unknown(self):
        async def leave_it_running():
            self.first = asyncio.create_task(self.held_refund(self.idem.once(name="pay"))("A"))
            await self.began.wait()

        with ThreadPoolExecutor() as pool:
            pool.submit(asyncio.run, leave_it_running()).result()
        with self.assert_refused("outcome_unknown"):
            self.idem.once(name="pay")(lambda order, note="": self.pay(order))("A")
        self.assertEqual(self.effects, [])
