// The calls that await an answer: what to send next, what to send again, and what to release.
//
// A call stays at its position in its message, and a message keeps its number when it is sent again.
// The coordinator applies each number once, so a resend never takes effect twice.

import { randomUUID } from "node:crypto";
import { Claims } from "./claims.js";
import { WarrenerError } from "./errors.js";
import { encode, exceeds } from "./json.js";
import type { Publication } from "./messages.js";
import { grantsOf, type WireAnswer } from "./protocol.js";

export const RESEND_SECONDS = 5;
export const BATCH_CALLS = 1_000;
// The rest of a message's 4 MiB is left for the punctuation of a batch.
const BATCH_BYTES = (4 << 20) - (64 << 10);
const DEPTH = 64;
/** Stands in for a call that has ended, so that the later calls keep their positions. */
export const PING = '{"op":"ping"}';

export interface CallOptions {
  /** Seconds that it may go unanswered. By default there is no limit. */
  timeout?: number;
  /** What is added to that once the coordinator says that the call is waiting. */
  wait?: number;
  /** Whether it needs a message to itself. */
  alone?: boolean;
  /** Whether it fails when the connection is lost, in place of being sent by the next caller. */
  endsWithCaller?: boolean;
  /** Whether the coordinator can answer a resend without remembering the first answer. */
  isRepeatable?: boolean;
}

export class Call {
  readonly answer: Promise<WireAnswer>;
  resolve!: (answer: WireAnswer) => void;
  reject!: (error: Error) => void;
  timeout: number;
  /** Whether the coordinator has said `waiting` since the call was last sent. */
  isWaiting = false;
  hasWaited = false;
  message: Message | undefined;
  position = 0;

  constructor(
    readonly text: string,
    readonly options: CallOptions,
  ) {
    this.timeout = options.timeout ?? Infinity;
    this.answer = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
  }
}

interface Message {
  readonly number: number;
  /** A call that has ended leaves a gap. */
  readonly calls: (Call | undefined)[];
  open: number;
  /** How many of its open calls are not repeatable. */
  unrepeatable: number;
  sinceSent: number;
}

export class Calls {
  readonly claims = new Claims();
  /** How many calls are open. */
  size = 0;
  readonly #client = randomUUID();
  readonly #unsent = new Set<Call>();
  /** The messages that have an open call, oldest first, by their correlation ids. */
  readonly #sent = new Map<string, Message>();
  /** Those whose first answers the coordinator must remember, oldest first. */
  readonly #remembered = new Set<Message>();
  readonly #toResend = new Set<Message>();
  readonly #onDue: () => void;
  #lastNumber = 0;

  constructor(onDue: () => void) {
    this.#onDue = onDue;
  }

  get isAnyDue(): boolean {
    return this.#unsent.size + this.#toResend.size > 0;
  }

  /** The longest that a message has been without an answer. `undefined` if all have had one. */
  get secondsOfSilence(): number | undefined {
    let longest = this.isAnyDue ? 0 : undefined;
    for (const { calls, sinceSent } of this.#sent.values()) {
      if (calls.some((call) => call && !call.isWaiting))
        longest = Math.max(longest ?? 0, sinceSent);
    }
    return longest;
  }

  /** Throws for a call that would get its whole batch refused. */
  add(json: string, options: CallOptions = {}): Call {
    if (exceeds(json, BATCH_BYTES, DEPTH)) {
      throw new WarrenerError("too_large", "a call holds at most 4 MiB and 64 levels; send less");
    }
    const call = new Call(json, options);
    this.size++;
    this.#unsent.add(call);
    this.#onDue();
    return call;
  }

  /** Resends come first. Even one call goes in an array, so that it is told `waiting`. */
  nextMessage(): Publication | undefined {
    const [message = this.#gather()] = this.#toResend;
    if (!message) return undefined;
    this.#toResend.delete(message);
    message.sinceSent = 0;
    const { number, calls } = message;
    while (!calls.at(-1)) calls.pop();
    const texts = calls.map((call) => {
      if (call) call.isWaiting = false;
      return call?.text ?? PING;
    });
    const [oldest = message] = this.#remembered;
    return {
      id: String(number),
      sequence: `${this.#client} ${number} ${Math.min(number, oldest.number)}`,
      text: calls[0]?.options.alone ? texts.join() : `[${texts.join()}]`,
    };
  }

  receive(id: string, body: unknown): void {
    const calls = this.#sent.get(id)?.calls ?? [];
    const answer = body as WireAnswer | WireAnswer[] | null;
    if (Array.isArray(answer)) {
      for (const [position, each] of answer.entries()) this.#answer(calls[position], each);
    } else if (answer?.index === undefined && calls.length > 0) {
      // It answers a call that went alone, or refuses the whole message.
      for (const call of calls) this.#answer(call, answer);
    } else {
      this.#answer(calls[answer?.index ?? 0], answer);
    }
  }

  /** Time passes only here, so a busy handler cannot time out a call whose answer has come. */
  advance(seconds: number, timeoutError: () => Error): void {
    for (const call of this.#open()) {
      call.timeout -= seconds;
      if (call.timeout < 0) this.#remove(call).reject(timeoutError());
    }
    for (const message of this.#sent.values()) {
      message.sinceSent += seconds;
      if (message.sinceSent > RESEND_SECONDS) this.#toResend.add(message);
    }
  }

  resendAll(): void {
    // Clearing first keeps them in the order in which they were made.
    this.#toResend.clear();
    for (const message of this.#sent.values()) this.#toResend.add(message);
    this.#onDue();
  }

  fail(error: Error, which: (call: Call) => unknown = () => true): void {
    for (const call of this.#open()) {
      if (which(call)) this.#remove(call).reject(error);
    }
  }

  *#open(): Generator<Call> {
    for (const { calls } of this.#sent.values()) {
      for (const call of calls) if (call) yield call;
    }
    yield* this.#unsent;
  }

  /** Makes a new message of the oldest unsent calls. */
  #gather(): Message | undefined {
    if (this.#unsent.size === 0) return undefined;
    const number = ++this.#lastNumber;
    const message: Message = { number, calls: [], open: 0, unrepeatable: 0, sinceSent: 0 };
    let bytes = 0;
    for (const call of this.#unsent) {
      const { alone, isRepeatable } = call.options;
      bytes += Buffer.byteLength(call.text);
      if (message.open > 0 && (alone || bytes > BATCH_BYTES)) break;
      this.#unsent.delete(call);
      call.message = message;
      call.position = message.open++;
      message.calls.push(call);
      if (!isRepeatable) message.unrepeatable++;
      if (alone || message.open === BATCH_CALLS) break;
    }
    this.#sent.set(String(number), message);
    if (message.unrepeatable > 0) this.#remembered.add(message);
    return message;
  }

  #answer(call: Call | undefined, answer: WireAnswer | null): void {
    if (typeof answer?.status !== "string") return;
    if (!call) {
      this.#releaseUnwanted(answer);
    } else if (answer.status === "waiting") {
      if (!call.hasWaited) call.timeout += call.options.wait ?? 0;
      call.isWaiting = call.hasWaited = true;
    } else if (answer.status === "error") {
      const { code = "unknown", message } = answer;
      this.#remove(call).reject(new WarrenerError(code, String(message)));
    } else {
      for (const { token } of grantsOf(answer)) this.claims.hold(token);
      if (answer.index !== undefined) delete answer.index;
      this.#remove(call).resolve(answer);
    }
  }

  /** Its call was given up on, or a new leader has granted one that was answered long ago. */
  #releaseUnwanted(answer: WireAnswer): void {
    for (const { key, token } of grantsOf(answer)) {
      if (this.claims.holds(token)) continue;
      const release = encode({ op: "release", key, token });
      this.add(release, { endsWithCaller: true }).answer.catch(() => {});
    }
  }

  #remove(call: Call): Call {
    const { message } = call;
    this.size--;
    if (!message) {
      this.#unsent.delete(call);
      return call;
    }
    message.calls[call.position] = undefined;
    if (!call.options.isRepeatable && --message.unrepeatable === 0)
      this.#remembered.delete(message);
    if (--message.open === 0) {
      this.#sent.delete(String(message.number));
      this.#toResend.delete(message);
    }
    return call;
  }
}
