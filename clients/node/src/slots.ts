// A worker's slots, and the claimed jobs that wait for one.

import type { Call, CallOptions } from "./calls.js";
import type { Client } from "./client.js";
import { Outcome } from "./outcome.js";
import { Pace } from "./pace.js";
import type { Claim, WireAnswer } from "./protocol.js";
import type { Handler } from "./run.js";
import { Running } from "./running.js";
import { Condition } from "./timing.js";

const CRASHES_TO_RUN_ALONE = 2;
/** A job that was claimed early and has not begun by then is left to another worker. */
const EARLY_WAIT_MS = 200;
// A claim that is granted after the client has closed would count as a crash.
const LAST_ANSWER_SECONDS = 3;

export class Slots {
  readonly changes = new Condition();
  readonly count: number;
  readonly pace: Pace;
  readonly closed: Promise<void>;
  isOpen = true;
  /** How many claims have no answered report yet. */
  unreported = 0;
  /** Why they closed by themselves. */
  error: unknown;
  readonly #client: Client;
  readonly #handler: Handler;
  readonly #asking = new Set<Call>();
  /** The runs that have not begun, oldest first. */
  #waiting: Running[] = [];
  readonly #running = new Set<Running>();
  /** A job that several workers died on runs alone, so that its next crash hits no other. */
  #suspect: Running | undefined;
  #earlyTimer: NodeJS.Timeout | undefined;
  #onClose!: () => void;

  constructor(client: Client, count: number, handler: Handler) {
    this.#client = client;
    this.count = count;
    this.pace = new Pace(count);
    this.#handler = handler;
    this.closed = new Promise((resolve) => {
      this.#onClose = resolve;
    });
  }

  /** Below 0 while jobs that were claimed early wait for a slot. */
  get free(): number {
    return this.count - this.#running.size - this.#waiting.length;
  }

  get takesJobs(): boolean {
    return this.isOpen && !this.#suspect;
  }

  close(error?: unknown): void {
    this.isOpen = false;
    this.error ??= error;
    this.#onClose();
    for (const call of this.#asking) call.timeout = Math.min(call.timeout, LAST_ANSWER_SECONDS);
    this.#releaseWaiting(() => true);
    this.changes.notify();
  }

  /** Ends once each handler has ended, or is no longer waited for. */
  async halt(): Promise<void> {
    for (const running of this.#running) running.revoke("halted");
    await this.changes.until(() => this.#running.size === 0);
  }

  /** A call that waits for a coordinator for as long as the slots are open. */
  async ask(json: string, options?: CallOptions): Promise<WireAnswer> {
    const call = this.#client.caller.send(json, options);
    if (!this.isOpen) call.timeout = LAST_ANSWER_SECONDS;
    this.#asking.add(call);
    return call.answer.finally(() => this.#asking.delete(call));
  }

  /** Runs the jobs in order, as slots allow. `onReported` follows the answer to a report. */
  add(claims: Claim[], onReported?: () => void): void {
    for (const claim of claims) {
      const running = new Running(this.#client, claim, onReported);
      this.unreported++;
      if (this.takesJobs) {
        if ((claim.crashes ?? 0) >= CRASHES_TO_RUN_ALONE) this.#suspect = running;
        this.#waiting.push(running);
        running.watch(this.#onUnwanted);
      } else {
        this.#report(running, Outcome.released());
      }
    }
    this.#begin();
    this.#watchEarly();
  }

  /** For a run whose claim is revoked or recalled before it begins. */
  readonly #onUnwanted = (unwanted: Running): void => {
    this.#releaseWaiting((running) => running === unwanted);
    this.pace.rest();
    this.changes.notify();
  };

  #watchEarly(): void {
    const next = this.#waiting[0];
    if (!next?.claim.early || this.#earlyTimer) return;
    const check = () => {
      this.#earlyTimer = undefined;
      this.#releaseLate(performance.now());
      this.#watchEarly();
    };
    const left = next.claimedAt + EARLY_WAIT_MS - performance.now();
    this.#earlyTimer = setTimeout(check, Math.max(1, left)).unref();
  }

  #releaseLate(now: number): void {
    const next = this.#waiting[0];
    if (next?.claim.early && now - next.claimedAt >= EARLY_WAIT_MS) this.#releaseEarly();
  }

  #releaseEarly(): void {
    this.#releaseWaiting((running) => running.claim.early);
    this.pace.rest();
  }

  #releaseWaiting(which: (running: Running) => unknown): void {
    const released = this.#waiting.filter(which);
    this.#waiting = this.#waiting.filter((running) => !which(running));
    for (const running of released) this.#report(running, Outcome.released());
  }

  #begin(): void {
    while (this.#waiting.length > 0 && this.#running.size < this.count) {
      // A handler that keeps the event loop busy holds up the timer.
      const now = performance.now();
      this.#releaseLate(now);
      const next = this.#waiting[0];
      if (!next || (next === this.#suspect && this.unreported > 1)) return;
      this.#waiting.shift();
      this.#running.add(next);
      next.run(this.#handler, (outcome) => {
        this.#running.delete(next);
        this.pace.noteRun(performance.now() - now);
        this.#report(next, outcome);
        if (outcome.isThrottled) this.#releaseEarly();
        this.#begin();
        this.changes.notify();
      });
    }
  }

  async #report(running: Running, outcome: Outcome): Promise<void> {
    try {
      await running.report(outcome);
    } catch (error) {
      if (this.isOpen) this.close(error);
    }
    running.onReported?.();
    this.unreported--;
    if (this.#suspect === running) this.#suspect = undefined;
    this.#begin();
    this.changes.notify();
  }
}
