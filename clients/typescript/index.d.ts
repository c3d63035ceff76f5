/** The flags of `idem serve`. Times are in seconds. */
export interface IdemOptions {
  /** `sqlite:PATH`, `postgres://…` or `redis://…`. The default is a SQLite file in the user's state directory. */
  store?: string;
  /** `file:PATH`, `sqlite:PATH`, `postgres://…` or `off`. */
  journal?: string;
  /** A webhook that is told of each unknown outcome. */
  notify?: string;
  /** Keeps this program's keys apart from others' in the same store. */
  name?: string;
  lease?: number;
  wait?: number;
  timeout?: number;
  settle?: number;
  watch?: number;
  /** Such as `400d`. */
  journalKeep?: string;
  sealKeysFile?: string;
  seal?: boolean;
  allowEviction?: boolean;
}

/** What a function gives in the end. Of an async iterable, that is its last value. */
export type Result<R> = Awaited<R> extends AsyncIterable<infer Last> ? Last : Awaited<R>;

/** What makes two calls of a function the same action. Times are in seconds. */
export interface Action<Args, Context extends unknown[], R> {
  /** The action, such as `refund`. Changing it runs old calls again. */
  name: string;
  /** The arguments that make it the same action, for 24 hours. With none, an equal call within 10 minutes is. */
  fields?: readonly string[];
  /** The arguments that may differ in a retry, such as text that a model wrote. */
  ignore?: readonly string[];
  /** Whose call it is. A task's id here makes the same action in a later task a new one. The default is one caller. */
  scope?: string | ((args: Args, ...context: Context) => Scope | Promise<Scope>);
  /** Finds out what became of a call whose outcome is unknown. It returns the result, or throws {@link NotDone}. */
  lookup?: (args: Args, ...context: Context) => Result<R> | Promise<Result<R>>;
  /** More arguments for the journal, to search by. */
  labels?: readonly string[];
  /** Lets `fields` that differ only in case or spelling be different actions. */
  exact?: boolean;
  /** What becomes of an equal call with no `fields`, once the first was answered. `auto` and `ask` are for a tool. */
  repeats?: "auto" | "replay" | "ask" | "run";
  /** Lets an argument `repeat_of` repeat an action that has `fields`. */
  repeatOf?: boolean;
  ttl?: number;
  timeout?: number;
  settle?: number;
  wait?: number;
}

/** A call whose scope is empty or missing does not run. */
export type Scope = string | number | null | undefined;

/** Guards functions. It starts `idem serve` at the first call. */
export class Idem {
  constructor(options?: IdemOptions);

  /**
   * Guards a function that a program calls. A retry gets the first value, or an {@link IdemError}.
   * The first argument is the action, and any others are a framework's context.
   */
  once<Args, Context extends unknown[], R>(
    action: Action<Args, Context, R>,
    fn: (args: Args, ...context: Context) => R,
  ): (args: Args & { repeat_of?: string | null }, ...context: Context) => Promise<Result<R>>;

  /** Guards a function that a model calls. A retry gets a text that says what happened, and what to do. */
  tool<Args, Context extends unknown[], R>(
    action: Action<Args, Context, R>,
    fn: (args: Args, ...context: Context) => R,
  ): (args: Args & { repeat_of?: string | null }, ...context: Context) => Promise<Result<R> | string>;

  /** Inside a guarded function or its look-up, returns an idempotency key for one of its calls to a vendor. */
  downstreamKey(step: string): string;

  /** Ends the child once no call is open. A program need not call this before it exits. */
  close(): Promise<void>;
}

/** Throw it where you know that nothing happened. The next call then runs. It does not count for a guarded function further out. */
export class NotDone extends Error {}

/** The guard's answer when it has no result to give. */
export class IdemError extends Error {
  constructor(code: string, message: string, id?: string, retryAfter?: number);
  /** Such as `in_progress`, `outcome_unknown` or `request_mismatch`. */
  readonly code: string;
  /** The record's id, for `idem show` and `repeat_of`. */
  readonly id: string | undefined;
  /** If the same call can succeed later, the seconds to wait first. */
  readonly retryAfter: number | undefined;
}
