// What can go wrong with a call.

import type { Answer, ErrorCode } from "./protocol.js";

/** Why a call failed. It never holds a password. */
export class WarrenerError extends Error {
  override readonly name = "WarrenerError";
  /** A newer coordinator may send a code that is not listed. */
  readonly code: ErrorCode;
  /** From `submitAll`, what became of each job, in order. */
  declare answers?: (Answer<"accepted" | "duplicate"> | WarrenerError)[];

  /** @internal */
  constructor(code: ErrorCode, message: string) {
    super(message);
    this.code = code;
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is WarrenerError {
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
      "the result was dropped, as it was not JSON, was over 64 KiB or 62 levels deep, or the " +
        "store was full; have the job store it elsewhere, and return where",
    );
  };
  Object.defineProperty(holder, field, { get, enumerable: false });
}
