"use strict";
// index.d.ts describes what is exported here.

const { createHash } = require("node:crypto");
const { Call, keySource } = require("./call.js");
const { Child, commandFor } = require("./child.js");
const { IdemError, NotDone } = require("./errors.js");
const { encodeArguments } = require("./json.js");

/** @typedef {import("../index.d.ts").Action<object, unknown[], unknown>} Action */
/** @typedef {(args: object, ...context: unknown[]) => unknown} Work */

class Idem {
  #command;
  /** @type {Child | undefined} */
  #child;

  /** @param {import("../index.d.ts").IdemOptions} [options] */
  constructor(options = {}) {
    this.#command = commandFor(options);
  }

  /**
   * @param {Action} action
   * @param {Work} fn
   */
  once(action, fn) {
    return guard(() => this.#connect(), action, fn, false);
  }

  /**
   * @param {Action} action
   * @param {Work} fn
   */
  tool(action, fn) {
    return guard(() => this.#connect(), action, fn, true);
  }

  /** @param {string} step */
  downstreamKey(step) {
    const source = keySource.getStore();
    if (!source) throw new Error("downstreamKey works only inside a guarded function or its look-up");
    return createHash("sha256").update(source + step).digest("hex").slice(0, 32);
  }

  async close() {
    await this.#child?.close();
  }

  #connect() {
    if (!this.#child || this.#child.retired) this.#child = new Child(this.#command);
    return this.#child;
  }
}

/**
 * @param {() => Child} connect
 * @param {Action} action
 * @param {Work} fn
 * @param {boolean} tool
 */
function guard(connect, action, fn, tool) {
  if (typeof action?.name !== "string" || typeof fn !== "function") {
    throw new TypeError('give the action and then the function, as in once({ name: "refund" }, refund)');
  }
  const { scope, lookup, repeatOf, ...settings } = action;
  const described = JSON.stringify({ ...settings, repeat_of: repeatOf, lookup: lookup !== undefined, tool });

  /**
   * @this {unknown}
   * @param {object} args
   * @param {unknown[]} context
   */
  async function guarded(args = {}, ...context) {
    const at = Date.now();
    // What is not in the first argument cannot tell calls apart, so the second call would be swallowed.
    const outside = typeof scope === "function" ? [] : context.slice(0, Math.max(fn.length - 1, 0));
    if (!isObject(args) || outside.some((value) => value != null && !isObject(value) && typeof value !== "function")) {
      throw new TypeError(`${action.name} did not run: give it all its arguments in one object, as only that tells its calls apart`);
    }
    const members = `"function":${described},"args":${encodeArguments(args, action.ignore ?? [])},"at":${at}`;
    const whose = typeof scope === "function" ? await scope(args, ...context) : scope;
    const call = new Call(connect, members, "scope" in action ? scopeText(whose) : undefined);

    const own = "repeat_of" in args ? Object.fromEntries(Object.entries(args).filter(([name]) => name !== "repeat_of")) : args;
    const signal = signalIn(context);
    signal?.throwIfAborted();
    const answer = call.perform(
      () => fn.call(this, own, ...context),
      (first) => lookup?.({ ...own, ...first }, ...context),
    );
    return signal ? untilAborted(answer, signal, call) : answer;
  }
  return Object.defineProperties(guarded, { name: { value: fn.name }, length: { value: fn.length } });
}

/**
 * @param {unknown} value
 * @returns {value is Record<string, unknown>}
 */
function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/**
 * Anything but a text or a number is sent as the empty scope, which is refused: all callers would share "undefined".
 * @param {unknown} scope
 */
function scopeText(scope) {
  return ["string", "bigint"].includes(typeof scope) || Number.isFinite(scope) ? String(scope) : "";
}

/** @param {unknown[]} context */
function signalIn(context) {
  return context
    .filter(isObject)
    .flatMap((value) => [value, value.abortSignal, value.signal])
    .find((value) => value instanceof AbortSignal);
}

/**
 * @param {Promise<unknown>} answer
 * @param {AbortSignal} signal
 * @param {Call} call
 */
function untilAborted(answer, signal, call) {
  return new Promise((resolve, reject) => {
    const abort = () => {
      call.abandon();
      reject(signal.reason);
    };
    signal.addEventListener("abort", abort, { once: true });
    answer.finally(() => signal.removeEventListener("abort", abort)).then(resolve, reject);
  });
}

exports.Idem = Idem;
exports.IdemError = IdemError;
exports.NotDone = NotDone;
