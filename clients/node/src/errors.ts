// What can go wrong with a call.

import type { Answer } from "./protocol.js";

/** Why a call failed. It never holds a password. */
export class WarrenerError extends Error {
  override readonly name = "WarrenerError";
  /**
   * The coordinator's error code, such as `full` or `over_budget`, or one of `busy`,
   * `no_coordinator`, `unreachable`, `denied`, `closed` and `result_dropped`.
   */
  readonly code: string;
  /** From `submitAll`, what became of each job, in order. */
  declare answers?: (Answer | WarrenerError)[];

  /** @internal */
  constructor(code: string, message: string) {
    super(message);
    this.code = code;
  }
}

export function hasCode(error: unknown, ...codes: string[]): error is WarrenerError {
  return error instanceof WarrenerError && codes.includes(error.code);
}

/** Takes what is left after destructuring, so that a misspelt option cannot go unnoticed. */
export function refuseUnknown(options: object): void {
  const [name] = Object.keys(options);
  if (name) throw new TypeError(`there is no option \`${name}\`; check its spelling`);
}

/** Makes reading a dropped result throw, since `undefined` would pass for a result. */
export function guardDropped(holder: object, field: "result" | "previous"): void {
  const get = () => {
    throw new WarrenerError(
      "result_dropped",
      "the result was dropped, as it was over 64 KiB or 62 levels deep, or the store was full; " +
        "have the job store it elsewhere, and return where",
    );
  };
  Object.defineProperty(holder, field, { get, enumerable: false });
}
