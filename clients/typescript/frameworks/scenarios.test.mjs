import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { Command, interrupt } from "@langchain/langgraph";
import { NotDone } from "idem-once";
import { Bank, event, open, refundAction, start } from "../test/support.mjs";
import * as ai from "./ai.mjs";
import * as langgraph from "./langgraph.mjs";

const idem = open({ after });
const first = '{"id":"re_1"}';
const second = '{"id":"re_2"}';

/** Returns a turn in which the model asks for the bank's refund. */
const ask = (bank, note) => () => [{ order: bank.order, note }];

for (const [name, { agent, taskOf }] of Object.entries({ ai, langgraph })) {
  const action = { ...refundAction, scope: taskOf };

  describe(name, () => {
    test("a timeout and a reworded retry have one effect", async () => {
      const [bank, timeout, slowReply] = [new Bank(), new AbortController(), event()];
      const refund = idem.tool(action, async () => {
        const made = bank.refund();
        timeout.abort();
        await slowReply;
        return made;
      });
      const calls = [];
      const run = agent((...args) => (calls[calls.length] = refund(...args)));
      await assert.rejects(run("task", [ask(bank, "broken")], timeout.signal));
      await assert.rejects(calls[0], { name: "AbortError" }); // so the framework's signal was found
      slowReply.resolve();
      const [read] = await run("task", [ask(bank, "it was damaged")]);
      assert.match(read, /already.*re_1/s);
      assert.equal(bank.refunds, 1);
    });

    test("a vendor's timeout and a reworded retry have one effect", async () => {
      const bank = new Bank();
      const run = agent(idem.tool(action, () => bank.refund() && Promise.reject(new Error("timed out"))));
      const read = await run("task", [ask(bank, "broken"), ask(bank, "it was damaged")]);
      assert.match(read[0], /timed out/);
      assert.match(read[1], /^The outcome of this action is unknown/);
      assert.equal(bank.refunds, 1);
    });

    test("parallel equal calls have one effect", async () => {
      const bank = new Bank();
      const read = await agent(idem.tool(action, bank.refund))("task", [() => Array(3).fill({ order: bank.order })]);
      assert.deepEqual(read.map((text) => text.endsWith(first)), [true, true, true]);
      assert.equal(bank.refunds, 1);
    });

    test("kill -9 mid-call and a look-up have one effect", async (t) => {
      const bank = new Bank();
      const program = start(t, bank, `
        import { agent, taskOf } from "../frameworks/${name}.mjs";
        const refund = new Idem().tool({ ...refundAction, scope: taskOf }, () => bank.refund() && process.kill(process.pid, "SIGKILL"));
        await agent(refund)("task", [() => [{ order }]]);`);
      assert.deepEqual(await program.ended, [null, "SIGKILL"]);
      const [read] = await agent(idem.tool({ ...action, lookup: bank.find }, bank.refund))("task", [ask(bank)]);
      assert.match(read, /found that this was already done.*re_1/s);
      assert.equal(bank.refunds, 1);
    });

    test("a refusal and then a retry have one effect", async (t) => {
      const bank = new Bank();
      const work = t.mock.fn(bank.refund);
      work.mock.mockImplementationOnce(() => Promise.reject(new NotDone("no funds")));
      const read = await agent(idem.tool(action, work))("task", [ask(bank), ask(bank)]);
      assert.match(read[0], /no funds/);
      assert.equal(read[1], first);
      assert.equal(bank.refunds, 1);
    });

    test("the same action in a later task has a second effect", async () => {
      const bank = new Bank();
      const run = agent(idem.tool(action, bank.refund));
      assert.deepEqual(await run("monday", [ask(bank)]), [first]);
      assert.deepEqual(await run("friday", [ask(bank)]), [second]);
      assert.match((await run("monday", [ask(bank)]))[0], /already.*re_1/s);
      assert.equal(bank.refunds, 2);
    });

    test("a question that is answered with repeat_of has a second effect", async () => {
      const bank = new Bank();
      const answer = (read) => [{ order: bank.order, repeat_of: read[1].match(/"repeat_of": "(.+?)"/)[1] }];
      const run = agent(idem.tool({ name: "refund", scope: taskOf, repeats: "ask" }, bank.refund));
      const read = await run("task", [ask(bank), ask(bank), answer, answer]);
      assert.match(read[1], /^Not run again/);
      assert.equal(read[2], second);
      assert.equal(bank.refunds, 2);
    });
  });
}

test("langgraph: an interrupt in a guarded tool is resumed, and going back to its checkpoint repeats nothing", async () => {
  const bank = new Bank();
  const refund = idem.tool({ ...refundAction, scope: langgraph.taskOf }, () => interrupt("Refund it?") === "yes" && bank.refund());
  const [graph, thread] = [langgraph.graphOf(refund, [ask(bank)]), { configurable: { thread_id: "task" } }];

  const paused = await graph.invoke(langgraph.prompt, thread);
  assert.equal(paused.__interrupt__[0].value, "Refund it?");
  assert.equal(bank.refunds, 0);
  const { config: checkpoint } = await graph.getState(thread);

  assert.deepEqual(langgraph.readIn(await graph.invoke(new Command({ resume: "yes" }), thread)), [first]);
  assert.match(langgraph.readIn(await graph.invoke(null, checkpoint))[0], /already.*re_1/s);
  assert.equal(bank.refunds, 1);
});
