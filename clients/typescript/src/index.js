"use strict";
// index.d.ts describes what is exported here.

const { createHash } = require("node:crypto");
const { Call, current } = require("./call.js");
const { Child, commandFor } = require("./child.js");
const { IdemError, NotDone } = require("./errors.js");
const { encodeArguments, encodeSettings } = require("./json.js");

/** @typedef {import("../index.d.ts").Idem} Declared */

/** @implements {Declared} */
class Idem {
  #command;
  /** @type {Child | undefined} */
  #child;

  /** @param {import("../index.d.ts").IdemOptions} [options] */
  constructor(options = {}) {
    this.#command = commandFor(options);
  }

  /** @type {Declared["once"]} */
  once(action, fn) {
    return guard(() => this.#connect(), action, fn, false);
  }

  /** @type {Declared["tool"]} */
  tool(action, fn) {
    return guard(() => this.#connect(), action, fn, true);
  }

  /** @param {string} step */
  downstreamKey(step) {
    const source = current.getStore()?.key;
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
 * @template Args, R
 * @template {unknown[]} Context
 * @param {() => Child} connect
 * @param {import("../index.d.ts").Action<Args, Context, R>} action
 * @param {(args: Args, ...context: Context) => R} fn
 * @param {boolean} tool
 */
function guard(connect, action, fn, tool) {
  if (typeof action?.name !== "string" || typeof fn !== "function") {
    throw new TypeError('give the action and then the function, as in once({ name: "refund" }, refund)');
  }
  const { scope, lookup, repeatOf, ...settings } = action;
  const described = encodeSettings({ ...settings, repeat_of: repeatOf, lookup: Boolean(lookup), tool });

  /**
   * @this {unknown}
   * @param {Args} args
   * @param {Context} context
   */
  async function guarded(args = /** @type {Args} */ ({}), ...context) {
    const at = Date.now() + 1; // rounded up, or a prompt retry would seem made before the answer, and so not be one
    if (!isObject(args) || (typeof scope !== "function" && hasData(context, fn))) {
      throw new TypeError(`${action.name} did not run: give it all its arguments in one object, as only that tells its calls apart`);
    }
    const encode = () => encodeArguments(args, action.ignore ?? []);
    const encoded = encode();
    const whose = typeof scope === "function" ? await scope(args, ...context) : scope;
    const members = `"function":${described},"args":${encoded},"at":${at}`;
    const call = new Call(connect, members, "scope" in action ? scopeText(whose) : undefined);

    /**
     * The caller goes on before the function begins. Changed arguments would do one action under another's key.
     * @param {new (message: string) => Error} Refusal
     */
    const ownArguments = (Refusal) => {
      if (encode() !== encoded) throw new Refusal(`the arguments of ${action.name} changed before it began: give each call its own object`);
      const { repeat_of, ...others } = args;
      return /** @type {Args} */ ("repeat_of" in args ? others : args);
    };
    const signal = signalIn(context);
    signal?.throwIfAborted();
    const answer = call.perform(
      () => fn.call(this, ownArguments(NotDone), ...context),
      (first) => lookup?.({ ...ownArguments(TypeError), ...first }, ...context),
    );
    return /** @type {Promise<import("../index.d.ts").Result<R>>} */ (signal ? untilAborted(answer, signal, call) : answer);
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
 * Reports whether there is plain data after the first argument. It could not tell two calls apart, so the second would not run.
 * @param {unknown[]} context
 * @param {{ length: number }} fn
 */
function hasData(context, fn) {
  const fromMap = fn.length < 2 && typeof context[0] === "number" && Array.isArray(context[1]); // as in orders.map(refund)
  return !fromMap && context.some((value) => value != null && !isObject(value) && typeof value !== "function");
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
