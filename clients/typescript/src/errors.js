"use strict";

class NotDone extends Error {
  name = "NotDone";
}

class IdemError extends Error {
  name = "IdemError";

  /**
   * @param {string} code
   * @param {string} message
   * @param {string} [id]
   * @param {number} [retryAfter]
   */
  constructor(code, message, id, retryAfter) {
    super(`${code}: ${message}${id ? ` (record ${id})` : ""}`);
    this.code = code;
    this.id = id;
    this.retryAfter = retryAfter;
  }
}

module.exports = { IdemError, NotDone };
