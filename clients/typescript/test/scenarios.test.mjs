import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { IdemError, NotDone } from "idem-once";
import { Bank, event, open, refundAction, start } from "./support.mjs";

test("a timeout and a reworded retry have one effect", async (t) => {
  const [bank, timeout, slowReply] = [new Bank(), new AbortController(), event()];
  const refund = open(t).once(refundAction, async () => {
    const made = bank.refund();
    timeout.abort(new Error("timed out"));
    await slowReply;
    return made;
  });
  await assert.rejects(refund({ order: bank.order, note: "broken" }, { signal: timeout.signal }), /timed out/);
  const retry = refund({ order: bank.order, note: "it was damaged" });
  slowReply.resolve();
  assert.deepEqual(await retry, { id: "re_1" });
  assert.equal(bank.refunds, 1);
});

test("a vendor's timeout leaves the outcome unknown, and a reworded retry does not run", async (t) => {
  const [bank, idem, timedOut] = [new Bank(), open(t), new Error("timed out")];
  const lost = () => {
    bank.refund();
    throw timedOut;
  };
  await assert.rejects(idem.once(refundAction, lost)({ order: bank.order, note: "broken" }), (error) => error === timedOut);
  const retry = { order: bank.order, note: "it was damaged" };
  const error = await idem.once(refundAction, lost)(retry).catch((thrown) => thrown);
  assert.ok(error instanceof IdemError);
  assert.equal(error.code, "outcome_unknown");
  assert.match(await idem.tool(refundAction, lost)(retry), new RegExp(`unknown.*${error.id}`));
  assert.equal(bank.refunds, 1);
});

test("with no fields, a reworded retry that follows a failure at once does not run", async (t) => {
  const idem = open(t);
  for (let i = 0; i < 20; i++) {
    const bank = new Bank();
    const refund = idem.tool({ name: "refund" }, () => bank.refund() && Promise.reject(new Error("timed out")));
    await assert.rejects(refund({ order: bank.order, note: "The parcel arrived broken, so we refund it." }), /timed out/);
    assert.match(await refund({ order: bank.order, note: "We are refunding this as it was damaged." }), /may be a retry/);
    assert.equal(bank.refunds, 1);
  }
});

test("parallel equal calls have one effect", async (t) => {
  const idem = open(t);
  for (const action of [refundAction, { name: "refund" }]) {
    const bank = new Bank();
    const calls = Array.from({ length: 20 }, () => ({ order: bank.order }));
    assert.deepEqual(await Promise.all(calls.map(idem.once(action, bank.refund))), Array(20).fill({ id: "re_1" }));
    assert.equal(bank.refunds, 1);
  }
});

for (const [when, work] of [["after", "bank.refund()"], ["before", ""]]) {
  test(`kill -9 ${when} the effect and a look-up have one effect, with no wait for the lease`, async (t) => {
    const bank = new Bank();
    const program = start(t, bank, `
      await new Idem({ lease: 3600 }).once({ ...refundAction, timeout: 0.2, settle: 0 }, () => {
        ${work};
        process.kill(process.pid, "SIGKILL");
      })({ order, note: "broken" });`);
    assert.deepEqual(await program.ended, [null, "SIGKILL"]);

    const lookup = t.mock.fn(bank.find);
    const refund = open(t).once({ ...refundAction, settle: 0, lookup }, bank.refund);
    // Until the lost attempt's timeout and settle have passed, its effect may still appear.
    const retry = () =>
      refund({ order: bank.order, note: "it was damaged" }).catch((error) => {
        assert.equal(error.code, "in_progress");
        return setTimeout(error.retryAfter * 1000).then(retry);
      });
    assert.deepEqual(await retry(), { id: "re_1" });
    assert.deepEqual(lookup.mock.calls[0].arguments, [{ order: bank.order, note: "broken" }]);
    assert.equal(bank.refunds, 1);
  });
}

test("a refusal and then a retry have one effect", async (t) => {
  const bank = new Bank();
  const work = t.mock.fn(bank.refund);
  work.mock.mockImplementationOnce(() => Promise.reject(new NotDone("no funds")));
  const refund = open(t).once(refundAction, work);
  await assert.rejects(refund({ order: bank.order }), NotDone);
  assert.deepEqual(await refund({ order: bank.order }), { id: "re_1" });
  assert.deepEqual(await refund({ order: bank.order }), { id: "re_1" });
  assert.equal(bank.refunds, 1);
});

test("the same action in a later task has a second effect", async (t) => {
  const bank = new Bank();
  const refund = open(t).once({ ...refundAction, scope: async (_, context) => context.task }, bank.refund);
  for (const [task, id] of [["monday", "re_1"], ["friday", "re_2"], ["monday", "re_1"], ["friday", "re_2"]]) {
    assert.deepEqual(await refund({ order: bank.order }, { task }), { id });
  }
  await assert.rejects(refund({ order: bank.order }, {}), { code: "scope_missing" });
  assert.equal(bank.refunds, 2);
});
