import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";
import { test } from "node:test";
import { Worker } from "node:worker_threads";
import { Bank, children, event, here, killChild, open, programFor, refundAction, start } from "./support.mjs";

async function assertReplayed(idem, bank) {
  assert.deepEqual(await idem.once(refundAction, bank.refund)({ order: bank.order }), { id: "re_1" });
  assert.equal(bank.refunds, 1);
}

test("the child starts at the first call, and serves the later ones", async (t) => {
  const [bank, before] = [new Bank(), children.length];
  const refund = open(t).once(refundAction, bank.refund);
  assert.equal(children.length, before);
  await refund({ order: bank.order });
  await refund({ order: bank.order });
  assert.equal(children.length, before + 1);
});

test("a program lives while a call is open, and ends with its child when idle", async (t) => {
  const program = start(t, new Bank(), `
    const refund = new Idem().once(refundAction, bank.refund);
    refund({ order }).then(() => refund({ order })).then(({ id }) => console.log(id));`);
  assert.equal(await program.line(), "re_1");
  assert.deepEqual(await program.ended, [0, null]);
});

test("a call outlives Ctrl-C to the process group, with the same child", async (t) => {
  const bank = new Bank();
  const program = start(t, bank, `
    import { children } from "./support.mjs";
    const ctrlC = event();
    process.on("SIGINT", ctrlC.resolve);
    const refund = new Idem().once(refundAction, async () => {
      console.log("running");
      await ctrlC;
      return bank.refund();
    });
    console.log((await refund({ order })).id, (await refund({ order })).id, children.length);`);
  assert.equal(await program.line(), "running");
  process.kill(-program.pid, "SIGINT");
  assert.equal(await program.line(), "re_1 re_1 1");
  assert.deepEqual(await program.ended, [0, null]);
  assert.equal(bank.refunds, 1);
});

test("a child that is killed while idle is started again, whether or not that has been noticed", async (t) => {
  const [bank, idem] = [new Bank(), open(t)];
  await assertReplayed(idem, bank);
  await killChild();
  await assertReplayed(idem, bank);
  children.at(-1).kill("SIGKILL");
  await assertReplayed(idem, bank);
});

for (const aborted of [false, true]) {
  test(`a result is handed in if the child is killed mid-call${aborted ? ", also when nobody waits" : ""}`, async (t) => {
    const [bank, idem, caller, returned] = [new Bank(), open(t), new AbortController(), event()];
    const call = idem.once(refundAction, async () => {
      if (aborted) caller.abort();
      await killChild();
      returned.resolve();
      return bank.refund();
    })({ order: bank.order }, caller.signal);
    if (aborted) await assert.rejects(call, { name: "AbortError" });
    else assert.deepEqual(await call, { id: "re_1" });
    await returned;
    await assertReplayed(open(t), bank);
  });
}

test("a blocked event loop keeps its key for longer than the lease", async (t) => {
  const [bank, idem] = [new Bank(), open(t, { lease: 2 })];
  const duplicate = programFor(bank, `
    const refund = new Idem({ wait: 2.5 }).once(refundAction, bank.refund);
    console.log(await refund({ order }).catch((error) => error.code));`);
  let told;
  await idem.once(refundAction, () => {
    told = execFileSync(process.execPath, duplicate, { cwd: here, encoding: "utf8" });
    return bank.refund();
  })({ order: bank.order });
  assert.equal(told, "in_progress\n");
  await assertReplayed(idem, bank);
});

test("worker threads share the records", async () => {
  const bank = new Bank();
  const source = `
    const { parentPort, workerData } = require("node:worker_threads");
    const idem = new (require(workerData.client).Idem)({ wait: 120 });
    idem.once({ name: "refund" }, () => require("node:fs").appendFileSync(workerData.file, "."))({ order: workerData.order })
      .then(() => idem.close());`;
  const workerData = { client: createRequire(import.meta.url).resolve("idem-once"), file: bank.file, order: bank.order };
  const exits = await Promise.all([1, 2].map(() => once(new Worker(source, { eval: true, workerData }), "exit")));
  assert.deepEqual(exits, [[0], [0]]);
  assert.equal(bank.refunds, 1);
});

test("a call that is aborted before it begins does not run, and leaves the key free", async (t) => {
  const [bank, idem, caller] = [new Bank(), open(t), new AbortController()];
  const refund = idem.once(refundAction, bank.refund);
  const call = refund({ order: bank.order }, { abortSignal: caller.signal });
  caller.abort();
  await assert.rejects(call, { name: "AbortError" });
  await assert.rejects(refund({ order: bank.order }, caller.signal), { name: "AbortError" });
  await idem.close();
  assert.equal(bank.refunds, 0);
  await assertReplayed(idem, bank);
});

test("close waits for an open call", async (t) => {
  const [bank, idem] = [new Bank(), open(t)];
  const call = idem.once(refundAction, bank.refund)({ order: bank.order });
  await idem.close();
  assert.equal(children.at(-1).exitCode, 0);
  assert.deepEqual(await call, { id: "re_1" });
});

test("if the child cannot start, the function does not run and the error says why", async (t) => {
  const bank = new Bank();
  const script = (name, line) => {
    const file = path.join(process.env.TEST_STATE, name);
    writeFileSync(file, `#!/bin/sh\necho '${line}'\nread -r line\n`, { mode: 0o755 });
    return file;
  };
  const cases = [
    [{ store: "nowhere:x" }, undefined, /nowhere/],
    [{ leese: 1 }, undefined, /--leese/],
    [{}, path.join(here, "absent"), /absent ENOENT/],
    [{}, script("other", "hello"), /not idem/],
    [{}, script("null", "null"), /not idem/],
    [{}, script("newer", '{"type":"ready","protocol":99}'), /protocol 99/],
  ];
  const { env } = process;
  t.after(() => (process.env = env));
  for (const [options, binary, message] of cases) {
    process.env = binary ? { ...env, IDEM_BIN: binary } : env;
    await assert.rejects(open(t, options).once(refundAction, bank.refund)({ order: bank.order }), { code: "guard_unavailable", message });
  }
  assert.equal(bank.refunds, 0);
});
