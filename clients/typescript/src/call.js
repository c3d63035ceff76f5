"use strict";
// One call of a guarded function. It does what the child says, and decides nothing.

const { AsyncLocalStorage } = require("node:async_hooks");
const { inspect } = require("node:util");
const { IdemError, NotDone } = require("./errors.js");
const { encodeResult } = require("./json.js");

/** @typedef {import("./child.js").Child} Child */
/** @typedef {import("./child.js").Message} Message */

/**
 * How a function ended: `result` is the JSON for the child, and `finish` returns or throws to its caller.
 * @typedef {{ result: string, finish: () => unknown }} Ending
 */

/** @type {AsyncLocalStorage<string | undefined>} the source of the running function's downstream keys */
const keySource = new AsyncLocalStorage();

const maxRestarts = 3;
const maxMessageLength = 2000;

let lastID = 0;

class Call {
  #id = ++lastID;
  /** @type {Message[]} */
  #inbox = [];
  #wake = () => {};
  /** @type {Child | undefined} */
  #child;
  #running = false;
  #abandoned = false;

  /**
   * @param {() => Child} connect returns a child that takes calls
   * @param {string} members of the call's line, as JSON
   * @param {string | undefined} scope
   */
  constructor(connect, members, scope) {
    this.connect = connect;
    this.members = members;
    this.scope = scope;
  }

  /**
   * @param {() => unknown} run
   * @param {(first: object | undefined) => unknown} lookUp
   */
  async perform(run, lookUp) {
    /** @type {Ending | undefined} */
    let ending;
    let handIn = "";
    this.#open(handIn);
    for (let restarts = 0; ; ) {
      const message = await this.#next();
      if (message.type === "run" && !this.#abandoned) {
        this.#running = true;
        ending = await attempt(message, run, isInterrupt);
        this.#running = false;
        handIn = `,"record":"${message.record}","attempt":"${message.attempt}","result":${ending.result}`;
        this.#sendResult(ending);
      } else if (message.type === "lookup" && !this.#abandoned) {
        const found = await attempt(message, () => lookUp(message.first), () => false);
        if (!this.#abandoned) this.#sendResult(found);
      } else if (message.type === "gone" && message.started && (ending || !this.#abandoned) && restarts++ < maxRestarts) {
        this.#open(handIn);
      } else if (message.type !== "run" && message.type !== "lookup") {
        return ending ? ending.finish() : answerIn(message);
      }
    }
  }

  /** Says that nobody waits for the answer. A function that has begun goes on, and its result is saved. */
  abandon() {
    this.#abandoned = true;
    this.#child?.send(JSON.stringify({ id: this.#id, type: "cancel", scope: this.scope, running: this.#running }));
  }

  /** @param {string} handIn */
  #open(handIn) {
    const scope = this.scope === undefined ? "" : `,"scope":${JSON.stringify(this.scope)}`;
    /** @param {Message} message */
    const receive = (message) => {
      this.#inbox.push(message);
      this.#wake();
    };
    try {
      this.#child = this.connect();
    } catch (error) {
      return receive({ type: "gone", message: String(error) });
    }
    this.#child.call(this.#id, `{"id":${this.#id},"type":"call",${this.members}${scope}${handIn}}`, receive);
    if (this.#abandoned) this.abandon();
  }

  /** @param {Ending} ending */
  #sendResult(ending) {
    this.#child?.send(`{"id":${this.#id},"type":"result","result":${ending.result}}`);
  }

  async #next() {
    for (;;) {
      const message = this.#inbox.shift();
      if (message) return message;
      await new Promise((resolve) => (this.#wake = () => resolve(undefined)));
    }
  }
}

/**
 * @param {Message} message
 * @param {() => unknown} work
 * @param {(error: unknown) => boolean} isControlFlow
 * @returns {Promise<Ending>}
 */
async function attempt(message, work, isControlFlow) {
  let value;
  try {
    value = await keySource.run(message.key, async () => lastOf(await work()));
  } catch (error) {
    return thrown(error instanceof NotDone || isControlFlow(error) ? "not_done" : "failed", error);
  }
  try {
    const member = value === undefined ? "" : `,"value":${encodeResult(value)}`;
    return { result: `{"outcome":"done"${member}}`, finish: () => value };
  } catch (error) {
    const why = `The function ran, so do not repeat it. But ${textOf(error)}. Have it return plain data.`;
    return thrown("not_kept", new IdemError("response_not_kept", why, message.record));
  }
}

/** @param {unknown} value */
async function lastOf(value) {
  if (typeof value !== "object" || value === null || !(Symbol.asyncIterator in value)) return value;
  let last;
  for await (last of /** @type {AsyncIterable<unknown>} */ (value));
  return last;
}

/**
 * LangGraph's interrupts and MCP's requests for input stop a function in order to call it again.
 * @param {unknown} error
 */
function isInterrupt(error) {
  return error instanceof Error && (("is_bubble_up" in error && error.is_bubble_up === true) || error.constructor.name === "UrlElicitationRequiredError");
}

/**
 * @param {string} outcome
 * @param {unknown} error
 * @returns {Ending}
 */
function thrown(outcome, error) {
  return {
    result: JSON.stringify({ outcome, message: textOf(error).slice(0, maxMessageLength) }),
    finish() {
      throw error;
    },
  };
}

/** @param {unknown} error */
function textOf(error) {
  return error instanceof Error ? String(error.message) : inspect(error);
}

/** @param {Message} message the last of a call whose function did not run */
function answerIn(message) {
  if (message.type === "gone") {
    throw new IdemError("guard_unavailable", `The function did not run, as its guard does not: ${message.message}`);
  }
  if (message.type === "error") {
    throw new IdemError(message.code ?? "", message.message ?? "", message.record, message.retry_after);
  }
  return message.text ?? message.value;
}

module.exports = { Call, keySource };
