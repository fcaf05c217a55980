// How a run ends, and the report that says so.

import { inspect } from "node:util";
import { refuseUnknown } from "./errors.js";
import type { DeliveredJob } from "./job.js";
import { encode, exceeds, extend, refuseOpaque, withoutNulls } from "./json.js";
import type { Duration } from "./protocol.js";

const RESULT_BYTES = 64 << 10;
const RESULT_DEPTH = 62;
const ERROR_CHARACTERS = 4_096;
const MOST_CAUSES = 8;

/**
 * How a run ended. A handler that returns anything else is done, with that as its result.
 * Outcomes can be compared with `assert.deepStrictEqual`.
 */
export class Outcome {
  /** Written at once, since the handler's object could change before it is reported. */
  #resultText: string | undefined;
  #whyDropped: string | undefined;

  private constructor(
    private readonly op: "done" | "fail" | "throttled" | "release",
    private readonly fields: Record<string, unknown>,
    private readonly freshFor?: Duration,
  ) {}

  /**
   * A result that is not JSON, or is over 64 KiB, is marked as dropped: the work is done all the
   * same, and a failure would repeat it. `fresh_for` replaces the job's.
   */
  static done(result?: unknown, { fresh_for, ...unknown }: { fresh_for?: Duration } = {}): Outcome {
    refuseUnknown(unknown);
    try {
      const outcome = new Outcome("done", { result: result ?? undefined }, fresh_for);
      if (result != null) outcome.#resultText = encodeResult(result);
      return outcome;
    } catch (error) {
      const outcome = new Outcome("done", { result_dropped: true }, fresh_for);
      outcome.#whyDropped = describe(error);
      return outcome;
    }
  }

  /** Spends an attempt, as throwing does. A permanent failure is not retried. */
  static fail(error: unknown, { permanent, ...unknown }: { permanent?: boolean } = {}): Outcome {
    refuseUnknown(unknown);
    const text = describe(error).slice(0, ERROR_CHARACTERS).toWellFormed();
    return new Outcome("fail", { error: text || "failed", permanent: Boolean(permanent) });
  }

  /** Pauses the job's lane for all workers, by a `Retry-After` header or for some seconds. */
  static throttled(retryAfter?: Duration | null): Outcome {
    // `Number(header)` is NaN for a date or for no header. The lane then backs off by itself.
    const retry_after = Number.isFinite(retryAfter)
      ? retryAfter
      : retryAfter?.toString().slice(0, 256).toWellFormed();
    return new Outcome("throttled", { retry_after });
  }

  /** Puts the job back in its queue, with no attempt spent. */
  static released(): Outcome {
    return new Outcome("release", {});
  }

  /** @internal */
  get whyDropped(): string | undefined {
    return this.#whyDropped;
  }

  /** @internal */
  report(job: DeliveredJob, token: number): string {
    let call = encode({ op: this.op, token, ...this.fields, result: undefined });
    if (this.#resultText) call = extend(call, "result", this.#resultText);
    if (this.freshFor === undefined) return extend(call, "job", job.text);
    // Only what `done` reads of a job, since writing the rest again could change it.
    const { url, worker, processor, exact, ticket } = job.fields;
    const named = { url, worker, processor, exact, ticket, fresh_for: this.freshFor };
    return extend(call, "job", withoutNulls(encode(named)));
  }
}

function encodeResult(result: unknown): string {
  const text = encode(result, refuseOpaque);
  if (!exceeds(text, RESULT_BYTES, RESULT_DEPTH)) return text;
  throw new RangeError("a result holds at most 64 KiB and 62 levels");
}

/** An error's text, followed by those of its causes: "fetch failed" alone says little. */
function describe(error: unknown, causes = MOST_CAUSES): string {
  if (!(error instanceof Error)) return typeof error === "string" ? error : inspect(error);
  return error.cause && causes ? `${error}: ${describe(error.cause, causes - 1)}` : `${error}`;
}
