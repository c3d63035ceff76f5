"use strict";
// The child process, and the lines to and from it.

const { spawn } = require("node:child_process");
const path = require("node:path");
const { decode } = require("./json.js");

const protocol = 1;

// These can hold a password, which every user of the machine could read in a command line.
const secretOptions = ["store", "journal", "notify"];

/**
 * A line from the child. `gone` is ours: the child has ended, and `started` says whether it was ever ready.
 * @typedef {object} Message
 * @property {"ready" | "failed" | "run" | "lookup" | "answer" | "error" | "gone"} type
 * @property {number} [id]
 * @property {number} [protocol]
 * @property {string} [record]
 * @property {string} [attempt]
 * @property {string} [key]
 * @property {object} [first]
 * @property {unknown} [value]
 * @property {string} [text]
 * @property {string} [code]
 * @property {string} [message]
 * @property {number} [retry_after]
 * @property {boolean} [started]
 */

/** @typedef {{ args: string[], env: Record<string, string>, cwd: string }} Command */

/**
 * @param {import("../index.d.ts").IdemOptions} options
 * @returns {Command}
 */
function commandFor(options) {
  /** @type {Command} */
  const command = { args: ["serve"], env: {}, cwd: process.cwd() };
  for (const [name, value] of Object.entries(options)) {
    if (value === undefined) continue;
    if (secretOptions.includes(name)) {
      command.env[`IDEM_${name.toUpperCase()}`] = value;
    } else {
      const flag = name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
      command.args.push(`--${flag}=${value}${typeof value === "number" ? "s" : ""}`);
    }
  }
  return command;
}

class Child {
  /** Whether it takes no more calls. */
  retired = false;

  /** @type {Map<number, (message: Message) => void>} */
  #open = new Map();
  /** @type {string[] | undefined} the lines that wait until it is ready */
  #unsent = [];
  /** @type {string | undefined} */
  #failure;
  #process;
  #ended;

  /** @param {Command} command */
  constructor({ args, env, cwd }) {
    const binary = process.env.IDEM_BIN || path.join(__dirname, "..", "bin", process.platform === "win32" ? "idem.exe" : "idem");
    // In a session of its own, it does not get the terminal's Ctrl-C. It ends when its input does.
    this.#process = spawn(binary, args, {
      cwd,
      env: { ...process.env, ...env },
      stdio: ["pipe", "pipe", "inherit"],
      detached: true,
      windowsHide: true,
    });
    this.#ended = new Promise((resolve) => {
      this.#process.on("error", (error) => (this.#failure ??= error.message));
      this.#process.on("close", (status, signal) => {
        this.#fail(`it ended with ${signal ?? `status ${status}`}`);
        resolve(undefined);
      });
    });
    this.#process.stdin?.on("error", () => {}); // "close" follows

    let rest = "";
    this.#process.stdout?.setEncoding("utf8").on("data", (/** @type {string} */ chunk) => {
      const lines = chunk.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop() ?? "";
      lines.forEach((line) => this.#receive(line));
    });
  }

  /**
   * Sends a call. Its messages go to listener, up to an answer, an error or `gone`.
   * @param {number} id
   * @param {string} line
   * @param {(message: Message) => void} listener
   */
  call(id, line, listener) {
    this.#open.set(id, listener);
    this.#keepProgramAlive(true);
    this.send(line);
  }

  /** @param {string} line */
  send(line) {
    if (this.#unsent) this.#unsent.push(line);
    else if (this.#process.stdin?.writable) this.#process.stdin.write(`${line}\n`);
  }

  async close() {
    this.retired = true;
    this.#keepProgramAlive(true);
    this.#restIfIdle();
    await this.#ended;
  }

  /** @param {string} line */
  #receive(line) {
    let message;
    try {
      message = /** @type {Message | null} */ (decode(line));
    } catch {
      message = null;
    }
    if (!message?.type) {
      this.#fail("it is not idem, as it wrote something other than a message");
    } else if (message.type === "ready" && message.protocol !== protocol) {
      this.#fail(`it speaks protocol ${message.protocol}, and this package speaks ${protocol}`);
    } else if (message.type === "ready") {
      const unsent = this.#unsent ?? [];
      this.#unsent = undefined;
      unsent.forEach((waiting) => this.send(waiting));
    } else if (message.type === "failed") {
      this.#failure = message.message;
    } else if (message.id !== undefined) {
      const listener = this.#open.get(message.id);
      if (message.type === "answer" || message.type === "error") {
        this.#open.delete(message.id);
        this.#restIfIdle();
      }
      listener?.(message);
    }
  }

  /** @param {string} why */
  #fail(why) {
    this.retired = true;
    this.#process.stdin?.destroy();
    const message = `${this.#process.spawnfile}: ${this.#failure ?? why}`;
    this.#open.forEach((listener) => listener({ type: "gone", started: !this.#unsent, message }));
    this.#open.clear();
    this.#keepProgramAlive(false);
  }

  #restIfIdle() {
    if (this.#open.size > 0) return;
    if (this.retired) this.#process.stdin?.end();
    else this.#keepProgramAlive(false);
  }

  /** @param {boolean} alive */
  #keepProgramAlive(alive) {
    const pipes = /** @type {(import("node:net").Socket | undefined)[]} */ ([this.#process.stdin, this.#process.stdout]);
    for (const handle of [this.#process, ...pipes]) {
      if (alive) handle?.ref();
      else handle?.unref();
    }
  }
}

module.exports = { Child, commandFor };
