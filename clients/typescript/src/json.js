"use strict";
// JSON that changes nothing: what would come back as something else is refused, and large integers survive.

const { randomUUID } = require("node:crypto");

const maxDepth = 500;

/**
 * Returns the JSON of a result. It throws a TypeError for one that {@link decode} would not give back.
 * @param {unknown} value
 */
function encodeResult(value) {
  return encode(value, "the result", true, 0);
}

/**
 * Returns the JSON of a call's arguments. They only tell calls apart, so a Date may become its text.
 * @param {object} args
 * @param {readonly string[]} ignored names that are left out if JSON cannot hold them
 */
function encodeArguments(args, ignored) {
  const kept = Object.entries(args).filter(([name, value]) => !ignored.includes(name) || canEncode(value));
  return encode(isPlain(args) ? Object.fromEntries(kept) : args, "args", false, 0);
}

/**
 * Returns the JSON of an action's settings. JSON.stringify would make `ttl: Infinity` null, which means the default.
 * @param {object} settings
 */
function encodeSettings(settings) {
  return encode(settings, "action", false, 0);
}

/** @param {unknown} value */
function canEncode(value) {
  try {
    encode(value, "", false, 0);
    return true;
  } catch {
    return false;
  }
}

/** @param {object} value */
function isPlain(value) {
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/**
 * @param {unknown} value
 * @param {string} path
 * @param {boolean} isResult
 * @param {number} depth
 * @returns {string}
 */
function encode(value, path, isResult, depth) {
  /** @param {string} what */
  const refusal = (what) => new TypeError(`${path.slice(0, 200)} is ${what}, which JSON cannot keep`);
  if (value === null || typeof value === "string" || typeof value === "boolean") {
    return JSON.stringify(value);
  }
  if (typeof value === "number") {
    if (!Number.isFinite(value)) throw refusal(String(value));
    if (isResult && Object.is(value, -0)) return "-0";
    // Written as an integer, a large number would come back as a bigint.
    return Math.abs(value) > Number.MAX_SAFE_INTEGER && isResult ? value.toExponential() : String(value);
  }
  if (typeof value === "bigint") {
    if (isResult && Number.isSafeInteger(Number(value))) throw refusal("a bigint that would come back as a number");
    return String(value);
  }
  if (typeof value !== "object") throw refusal(`of type ${typeof value}`);
  if (depth > maxDepth) throw refusal("circular or nested too deeply");
  if (Array.isArray(value)) {
    const items = Array.from(value, (item, i) => encode(isResult ? item : (item ?? null), `${path}[${i}]`, isResult, depth + 1));
    return `[${items.join(",")}]`;
  }
  if (isPlain(value)) {
    const members = Object.entries(value)
      .filter(([, member]) => member !== undefined)
      .map(([name, member]) => `${JSON.stringify(name)}:${encode(member, `${path}.${name}`, isResult, depth + 1)}`);
    return `{${members.join(",")}}`;
  }
  if (!isResult && "toJSON" in value && typeof value.toJSON === "function") {
    return encode(value.toJSON(), path, isResult, depth + 1);
  }
  throw refusal(`of class ${value.constructor?.name}`);
}

const stringOrNumber = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/**
 * Is JSON.parse, but gives an integer that a number cannot hold as a bigint.
 * @param {string} text
 * @returns {unknown}
 */
function decode(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  // Node 20 does not show a reviver the source, so such integers travel as marked strings.
  const mark = randomUUID();
  const marked = text.replace(stringOrNumber, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${mark}${token}"` : token,
  );
  return JSON.parse(marked, (_, value) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

module.exports = { decode, encodeArguments, encodeResult, encodeSettings };
