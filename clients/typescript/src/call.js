"use strict";
// One call of a guarded function. It does what the child says, and decides nothing.

const { AsyncLocalStorage } = require("node:async_hooks");
const { inspect } = require("node:util");
const { IdemError, NotDone } = require("./errors.js");
const { encodeResult } = require("./json.js");

/** @typedef {import("./child.js").Child} Child */
/** @typedef {import("./child.js").Message} Message */

/**
 * How a function or a look-up ended.
 * @typedef {object} Ending
 * @property {string} result the JSON for the child
 * @property {() => unknown} finish returns or throws to the caller
 * @property {boolean} [interrupted]
 */

/**
 * Of the function that is running: the source of its downstream keys, and what guarded functions have thrown inside it.
 * @type {AsyncLocalStorage<{ key: string | undefined, innerErrors: Set<unknown> }>}
 */
const current = new AsyncLocalStorage();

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
  /** @type {Message | undefined} */
  #latest;
  /** @type {Ending | undefined} what the caller gets in place of the child's answer */
  #ending;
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
    let handIn = ""; // the result, for the next child if this one ends before it has answered
    let restarts = 0;
    this.#open(handIn);
    for (;;) {
      const message = await this.#next();
      if (message.type === "run") {
        if (!this.#abandoned) handIn = await this.#run(message, run);
      } else if (message.type === "lookup") {
        // Not awaited, as the child answers without a look-up that takes too long.
        if (!this.#abandoned) void this.#lookUp(message, () => lookUp(message.first));
      } else if (message.type === "gone" && message.started && (handIn || !this.#abandoned) && restarts++ < maxRestarts) {
        this.#open(handIn);
      } else {
        return this.#ending ? this.#ending.finish() : answerIn(message);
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
      this.#latest = message;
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

  /**
   * @param {Message} message
   * @param {() => unknown} work
   */
  async #run(message, work) {
    this.#running = true;
    this.#ending = await attempt(message, work);
    this.#running = false;
    this.#sendResult(this.#ending);
    return `,"record":"${message.record}","attempt":"${message.attempt}","result":${this.#ending.result}`;
  }

  /**
   * @param {Message} message
   * @param {() => unknown} work
   */
  async #lookUp(message, work) {
    const found = await attempt(message, work);
    if (this.#abandoned || this.#latest !== message) return;
    if (found.interrupted) this.#ending = found;
    this.#sendResult(found);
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
 * @param {Message} message a run or a lookup
 * @param {() => unknown} work
 * @returns {Promise<Ending>}
 */
async function attempt(message, work) {
  const innerErrors = new Set();
  let value;
  try {
    value = await current.run({ key: message.key, innerErrors }, async () => lastOf(await work()));
  } catch (error) {
    current.getStore()?.innerErrors.add(error);
    if (isInterrupt(error)) return { ...thrown(message.type === "run" ? "not_done" : "failed", error), interrupted: true };
    // An inner function's NotDone says nothing of what this one did before it.
    return thrown(error instanceof NotDone && !innerErrors.has(error) ? "not_done" : "failed", error);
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
 * A ParentCommand travels as an interrupt does, but the function is not called again.
 * @param {unknown} error
 */
function isInterrupt(error) {
  if (!(error instanceof Error)) return false;
  if ("is_bubble_up" in error) return error.is_bubble_up === true && error.name !== "ParentCommand";
  return error.constructor.name === "UrlElicitationRequiredError";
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
    throw new IdemError("guard_unavailable", `The function did not run, as its guard is not running: ${message.message}`);
  }
  if (message.type === "error") {
    throw new IdemError(message.code ?? "", message.message ?? "", message.record, message.retry_after);
  }
  return message.text ?? message.value;
}

module.exports = { Call, current };
