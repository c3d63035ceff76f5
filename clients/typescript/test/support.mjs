// What the tests share. Importing it gives the process a state directory of its own.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { subscribe } from "node:diagnostics_channel";
import { once } from "node:events";
import { appendFileSync, existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import path from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { Idem, NotDone } from "idem-once";

// A program that a test starts shares that test's directory.
if (!process.env.TEST_STATE) {
  process.env.TEST_STATE = process.env.XDG_STATE_HOME = mkdtempSync(path.join(tmpdir(), "idem-once-"));
  process.on("exit", () => rmSync(process.env.TEST_STATE, { recursive: true, force: true }));
}
for (const name of Object.keys(process.env)) {
  if (name.startsWith("IDEM_") && name !== "IDEM_BIN") delete process.env[name];
}

/** Every process that this one has started. */
export const children = [];
subscribe("child_process", (event) => children.push(event.process));

/** Kills the process that was started last, and waits for its end. */
export async function killChild() {
  const child = children.at(-1);
  child.ref();
  child.kill("SIGKILL");
  await once(child, "close");
}

/** Returns an Idem that is closed after the test. Its duplicates wait for longer than any test takes. */
export function open(t, options) {
  const idem = new Idem({ wait: 120, ...options });
  t.after(() => idem.close());
  return idem;
}

/** Returns a promise with its `resolve`. */
export function event() {
  let resolve;
  const promise = new Promise((given) => (resolve = given));
  return Object.assign(promise, { resolve });
}

/** A provider whose refunds are in a file, so that they outlive a program. Each is for an order of its own. */
export class Bank {
  constructor(order = randomUUID()) {
    this.order = order;
    this.file = path.join(process.env.TEST_STATE, order);
  }

  get refunds() {
    return existsSync(this.file) ? readFileSync(this.file).length : 0;
  }

  refund = () => {
    appendFileSync(this.file, ".");
    return { id: `re_${this.refunds}` };
  };

  find = () => {
    if (this.refunds === 0) throw new NotDone("no such refund");
    return { id: `re_${this.refunds}` };
  };
}

export const refundAction = { name: "refund", fields: ["order"], ignore: ["note"] };

/** Returns node's arguments for a module's source, in which `bank` and what the tests share are in scope. */
export function programFor(bank, source) {
  const start = `
    import { Idem } from "idem-once";
    import { Bank, event, refundAction } from ${JSON.stringify(import.meta.url)};
    const bank = new Bank("${bank.order}"), order = bank.order;`;
  return ["--input-type=module", "--eval", start + source];
}

export const here = path.dirname(fileURLToPath(import.meta.url));

/** Starts such a program in a process group of its own. `ended` waits for its idem too, which shares its stderr. */
export function start(t, bank, source) {
  const program = spawn(process.execPath, programFor(bank, source), { cwd: here, detached: true });
  t.after(() => program.kill("SIGKILL"));
  program.stderr.pipe(process.stderr, { end: false });
  const lines = createInterface({ input: program.stdout })[Symbol.asyncIterator]();
  return Object.assign(program, { ended: once(program, "close"), line: async () => (await lines.next()).value });
}
