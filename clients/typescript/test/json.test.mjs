import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { after, test } from "node:test";
import { Bank, open, refundAction } from "./support.mjs";

const idem = open({ after });

async function replayOf(value) {
  const args = { order: randomUUID() };
  assert.equal(await idem.once(refundAction, () => value)(args), value);
  return idem.once(refundAction, () => assert.fail("it ran again"))(args);
}

test("large integers and empty results are replayed as they were", async () => {
  for (const value of [2n ** 53n + 1n, -(10n ** 40n), 2 ** 63, Number.MAX_SAFE_INTEGER, -0, 0, "", false, null, undefined]) {
    assert.equal(await replayOf(value), value);
  }
});

test("large integers that a number would confuse are different actions", async () => {
  const bank = new Bank();
  const refund = idem.once(refundAction, bank.refund);
  for (const order of [2n ** 53n, 2n ** 53n + 1n, 2n ** 53n]) await refund({ order });
  assert.equal(bank.refunds, 2);
});

test("a result that JSON would change is refused by its path, and the function does not run again", async (t) => {
  const circular = {};
  circular.next = circular;
  const cases = [
    [{ at: new Date() }, /result\.at is of class Date/],
    [[new Map()], /result\[0\] is of class Map/],
    [Buffer.from("a"), /of class Buffer/],
    [{ total: NaN }, /result\.total is NaN/],
    [[undefined], /result\[0\] is of type undefined/],
    [{ toJSON: () => 1 }, /of type function/],
    [5n, /come back as a number/],
    [circular, /circular/],
  ];
  for (const [value, message] of cases) {
    const [work, args] = [t.mock.fn(() => value), { order: randomUUID() }];
    const refund = idem.once(refundAction, work);
    await assert.rejects(refund(args), { code: "response_not_kept", message });
    await assert.rejects(refund(args), { code: "response_not_kept" });
    assert.equal(work.mock.callCount(), 1);
  }
});

test("an argument that JSON cannot hold is refused unless it is ignored", async () => {
  const bank = new Bank();
  const refund = idem.once(refundAction, bank.refund);
  await assert.rejects(refund({ order: bank.order, items: new Set() }), /args\.items is of class Set/);
  await refund({ order: bank.order, due: new Date(0), note: new Set() });
  await assert.rejects(refund({ order: bank.order, due: new Date(1) }), { code: "request_mismatch" });
  assert.equal(bank.refunds, 1);
});

function randomValue(seed) {
  const below = (n) => (seed = (seed * 48271) % 0x7fffffff) % n;
  const pick = (choices) => choices[below(choices.length)];
  const some = (make) => Array.from({ length: below(5) }, make);
  const pieces = ['"', "\\", "\n", "\0", "\u2028", "\ud800", "é", "😀", "<", ":", "-", "e", "12345678901234567890", "__proto__"];
  const text = () => some(() => pick(pieces)).join("");
  const leaves = [
    text,
    () => pick([null, true, false, -0, Number.MIN_VALUE, Number.MAX_VALUE]),
    () => pick([1, -1]) * (2 ** 53 - 2 + below(5)),
    () => (below(2e9) / 7) * 10 ** (below(60) - 30),
    () => pick([1n, -1n]) * (2n ** BigInt(53 + below(80)) + BigInt(below(3))),
  ];
  const value = (depth) => {
    const branches = [() => some(() => value(depth - 1)), () => Object.fromEntries(some(() => [text(), value(depth - 1)]))];
    return pick(depth > 0 && below(4) > 0 ? branches : leaves)();
  };
  return value(4);
}

test("any plain value is replayed as it was", async () => {
  const seeds = Array.from({ length: 300 }, (_, i) => 7919 * (i + 1));
  await Promise.all(seeds.map(async (seed) => assert.deepEqual([seed, await replayOf(randomValue(seed))], [seed, randomValue(seed)])));
});
