// The calls that await an answer: what to send next, what to send again, and what to release.

import { Claims } from "./claims.js";
import { WarrenerError } from "./errors.js";
import { encode, exceeds, extend } from "./json.js";
import { isGrant, type WireAnswer } from "./protocol.js";

export const RESEND_SECONDS = 5;
export const BATCH_CALLS = 1_000;
// The rest of a message's 4 MiB is left for call ids and the punctuation of a batch.
const BATCH_BYTES = (4 << 20) - (64 << 10);
const DEPTH = 64;

export interface CallOptions {
  /** Seconds that it may go unanswered. By default there is no limit. */
  timeout?: number;
  /** What is added to that once the coordinator says that the call is waiting. */
  wait?: number;
  /** Whether it needs a message to itself. */
  alone?: boolean;
  /** Whether it fails when the connection is lost, in place of being sent by the next caller. */
  endsWithCaller?: boolean;
}

export interface Call extends CallOptions {
  readonly id: string;
  readonly text: string;
  readonly answer: Promise<WireAnswer>;
  readonly resolve: (answer: WireAnswer) => void;
  readonly reject: (error: Error) => void;
  timeout: number;
  batch?: string;
  sinceSent: number;
}

export class Calls {
  readonly claims = new Claims();
  readonly #pending = new Map<string, Call>();
  readonly #unsent = new Set<Call>();
  readonly #onUnsent: () => void;
  #lastId = 0;

  constructor(onUnsent: () => void) {
    this.#onUnsent = onUnsent;
  }

  get size(): number {
    return this.#pending.size;
  }

  /** Throws for a call that would get its whole batch refused. */
  add(json: string, options: CallOptions = {}): Call {
    if (exceeds(json, BATCH_BYTES, DEPTH)) {
      throw new WarrenerError("too_large", "a call holds at most 4 MiB and 64 levels; send less");
    }
    const id = String(++this.#lastId);
    const text = extend(json, "call_id", `"${id}"`);
    let resolve!: Call["resolve"];
    let reject!: Call["reject"];
    const answer = new Promise<WireAnswer>((...settlers) => {
      [resolve, reject] = settlers;
    });
    const call = { id, text, answer, resolve, reject, sinceSent: 0, timeout: Infinity, ...options };
    this.#pending.set(id, call);
    this.#queue(call);
    return call;
  }

  /** Even one call goes in an array, so that it is told `waiting`. */
  nextBatch(): { batch: string; text: string } | undefined {
    const batch = String(++this.#lastId);
    const texts: string[] = [];
    let bytes = 0;
    for (const call of this.#unsent) {
      bytes += Buffer.byteLength(call.text);
      if (texts.length && (call.alone || bytes > BATCH_BYTES)) break;
      this.#unsent.delete(call);
      call.batch = batch;
      call.sinceSent = 0;
      if (call.alone) return { batch, text: call.text };
      if (texts.push(call.text) === BATCH_CALLS) break;
    }
    return texts.length ? { batch, text: `[${texts.join()}]` } : undefined;
  }

  receive(batch: string, body: unknown): void {
    for (const answer of [body].flat() as WireAnswer[]) {
      if (typeof answer?.status !== "string") continue;
      const call = this.#pending.get(answer.call_id as string);
      if (call) {
        this.#answer(call, answer);
      } else if (answer.call_id === undefined) {
        this.fail(refusal(answer), (call) => call.batch === batch);
      } else if (isGrant(answer) && !this.claims.holds(answer.token)) {
        // Its call was given up on, or a new leader has granted one that was answered long ago.
        const release = encode({ op: "release", key: answer.key, token: answer.token });
        this.add(release, { endsWithCaller: true }).answer.catch(() => {});
      }
    }
  }

  /** Time passes only here, so a busy handler cannot time out a call whose answer has come. */
  advance(seconds: number, timeoutError: () => Error): void {
    for (const call of this.#pending.values()) {
      call.timeout -= seconds;
      call.sinceSent += seconds;
      if (call.timeout < 0) this.#remove(call).reject(timeoutError());
      else if (call.sinceSent > RESEND_SECONDS) this.#queue(call);
    }
  }

  resendAll(): void {
    // Clearing first keeps them in the order in which they were made.
    this.#unsent.clear();
    for (const call of this.#pending.values()) this.#queue(call);
  }

  fail(error: Error, which: (call: Call) => unknown = () => true): void {
    for (const call of this.#pending.values()) {
      if (which(call)) this.#remove(call).reject(error);
    }
  }

  #answer(call: Call, answer: WireAnswer): void {
    if (answer.status === "waiting") {
      call.timeout += call.wait ?? 0;
      call.wait = 0;
    } else if (answer.status === "error") {
      this.#remove(call).reject(refusal(answer));
    } else {
      if (isGrant(answer)) this.claims.hold(answer.token);
      const { call_id: _id, index: _index, ...fields } = answer;
      this.#remove(call).resolve(fields);
    }
  }

  #queue(call: Call): void {
    this.#unsent.add(call);
    this.#onUnsent();
  }

  #remove(call: Call): Call {
    this.#pending.delete(call.id);
    this.#unsent.delete(call);
    return call;
  }
}

function refusal({ code, message }: WireAnswer): WarrenerError {
  return new WarrenerError(code ?? "unknown", String(message));
}
