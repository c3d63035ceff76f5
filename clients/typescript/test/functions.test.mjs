import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { createRequire } from "node:module";
import { after, test } from "node:test";
import { Idem, IdemError, NotDone } from "idem-once";
import { Bank, event, open, refundAction } from "./support.mjs";

const idem = open({ after });

/** Leaves the outcome of the bank's order unknown. */
async function lose(bank, action = refundAction) {
  await assert.rejects(idem.once(action, () => Promise.reject(new Error("lost")))({ order: bank.order }), /lost/);
}

const bubbleUp = (name) => Object.assign(new Error(name), { name, is_bubble_up: true });

test("require and import give the same classes", () => {
  assert.deepEqual({ ...createRequire(import.meta.url)("idem-once") }, { Idem, IdemError, NotDone });
});

test("a function keeps its name, length, this, context and async context", async () => {
  const [{ order }, storage, context] = [new Bank(), new AsyncLocalStorage(), { circular: globalThis }];
  const shop = {
    refund: idem.once(refundAction, function refund(args, given) {
      return [this === shop, args, given === context, storage.getStore()];
    }),
  };
  assert.deepEqual([shop.refund.name, shop.refund.length], ["refund", 2]);
  const want = [true, { order }, true, "mine"];
  assert.deepEqual(await storage.run("mine", () => shop.refund({ order, repeat_of: null }, context)), want);
  assert.deepEqual(await shop.refund({ order }, { another: "context" }), want);
});

test("an async generator runs to its end, and its last value is the result", async () => {
  const bank = new Bank();
  const refund = idem.once(refundAction, async function* () {
    yield "working";
    yield bank.refund();
  });
  assert.deepEqual([await refund({ order: bank.order }), await refund({ order: bank.order })], [{ id: "re_1" }, { id: "re_1" }]);
});

test("data outside the first argument is refused", async () => {
  const bank = new Bank();
  const refund = idem.once(refundAction, (_, cents = 0) => [bank.refund(), cents]);
  for (const args of [[bank.order], [[bank.order]], [null], [{ order: bank.order }, 500]]) {
    await assert.rejects(refund(...args), /all its arguments in one object/);
  }
  assert.equal(bank.refunds, 0);
});

test("arguments that change before the function begins are refused", async () => {
  const [bank, other] = [new Bank(), new Bank()];
  const refund = idem.once(refundAction, ({ order }) => new Bank(order).refund());
  const args = { order: bank.order };
  const call = refund(args);
  args.order = other.order;
  await assert.rejects(call, /changed before it began/);
  await refund({ order: bank.order });
  assert.deepEqual([bank.refunds, other.refunds], [1, 0]);
});

test("a wrong setting is named, and nothing runs", async () => {
  const bank = new Bank();
  assert.throws(() => idem.once(bank.refund), /give the action and then the function/);
  assert.throws(() => idem.once({ name: "refund", ttl: Infinity }, bank.refund), /action.ttl is Infinity/);
  await assert.rejects(idem.once({ name: "refund", field: ["order"] }, bank.refund)({}), /"field"/);
  await assert.rejects(idem.once({ name: "refund", scope: undefined }, bank.refund)({}), { code: "scope_missing" });
  assert.equal(bank.refunds, 0);
});

test("an inner function's NotDone does not free the outer one's key", async () => {
  const bank = new Bank();
  const notify = idem.once({ name: "notify" }, () => Promise.reject(new NotDone("no address")));
  const refund = idem.once(refundAction, (args) => bank.refund() && notify(args));
  await assert.rejects(refund({ order: bank.order }), NotDone);
  await assert.rejects(refund({ order: bank.order }), { code: "outcome_unknown" });
  assert.equal(bank.refunds, 1);
});

test("an interrupt passes through and frees the key, and a command to the parent graph does not free it", async () => {
  class UrlElicitationRequiredError extends Error {}
  const bank = new Bank();
  for (const error of [bubbleUp("GraphInterrupt"), new UrlElicitationRequiredError(), bubbleUp("ParentCommand")]) {
    await assert.rejects(idem.once(refundAction, () => Promise.reject(error))({ order: bank.order }), (got) => got === error);
  }
  await assert.rejects(idem.once(refundAction, bank.refund)({ order: bank.order }), { code: "outcome_unknown" });
});

test("an interrupt in a look-up passes through, and settles nothing", async () => {
  const [bank, interrupt, action] = [new Bank(), bubbleUp("GraphInterrupt"), { ...refundAction, settle: 0 }];
  await lose(bank, action);
  const refund = idem.once({ ...action, lookup: () => Promise.reject(interrupt) }, bank.refund);
  await assert.rejects(refund({ order: bank.order }), (got) => got === interrupt);
  await assert.rejects(idem.once(action, bank.refund)({ order: bank.order }), { code: "outcome_unknown" });
  assert.equal(bank.refunds, 0);
});

test("a look-up that hangs, fails or returns nothing leaves the outcome unknown", async () => {
  for (const settings of [{ lookup: event, timeout: 0.05 }, { lookup: () => Promise.reject(new Error("down")) }, { lookup() {} }]) {
    const bank = new Bank();
    await lose(bank);
    await assert.rejects(idem.once({ ...refundAction, ...settings }, bank.refund)({ order: bank.order }), { code: "outcome_unknown" });
    assert.equal(bank.refunds, 0);
  }
});

test("a downstream key is the same in the look-up, and differs by step and by action", async () => {
  const keys = () => [idem.downstreamKey("refund"), idem.downstreamKey("mail")];
  const [{ order }, other] = [new Bank(), new Bank()];
  const first = await idem.once(refundAction, () => Promise.reject(keys()))({ order }).catch((thrown) => thrown);
  const refund = idem.once({ ...refundAction, lookup: keys }, keys);
  assert.deepEqual(await refund({ order }), first);
  assert.equal(new Set([...first, ...(await refund({ order: other.order }))]).size, 4);
  assert.throws(keys, /only inside a guarded function/);
});
