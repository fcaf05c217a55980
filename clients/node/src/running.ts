// A job that has its claim: its handler, its revocation, and its report.

import type { Watcher } from "./claims.js";
import type { Client } from "./client.js";
import { hasCode } from "./errors.js";
import { nameJob, redact, showError } from "./log.js";
import { Notes, type Recipient } from "./notes.js";
import { Outcome } from "./outcome.js";
import { type Claim, seconds } from "./protocol.js";
import { callHandler, type Handler, type RunContext } from "./run.js";
import { after } from "./timing.js";

/** How long a revoked handler is waited for. The coordinator delays the next run by 5 s. */
const REVOKED_SECONDS = 3.75;
/** The same after a halt, which by default begins 5 s before Kubernetes kills the process. */
const HALTED_SECONDS = 2;

export class Running implements RunContext, Watcher, Recipient {
  isRevoked = false;
  readonly notes: Notes;
  readonly claimedAt = performance.now();
  /** Made only when it is needed, since it costs more than the rest of a short run. */
  #revocation: AbortController | undefined;
  readonly #timers: (NodeJS.Timeout | undefined)[] = [];
  /** Set until the handler begins. */
  #onUnwanted: ((running: Running) => void) | undefined;
  /** Set while the handler runs. */
  #end: ((outcome: Outcome) => void) | undefined;

  constructor(
    readonly client: Client,
    readonly claim: Claim,
    /** Called when the report has been answered. */
    readonly onReported?: () => void,
  ) {
    this.notes = new Notes(this);
  }

  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  get #controller(): AbortController {
    this.#revocation ??= new AbortController();
    return this.#revocation;
  }

  /** `onUnwanted` is called if the claim is revoked or recalled before the handler begins. */
  watch(onUnwanted: (running: Running) => void): void {
    this.#onUnwanted = onUnwanted;
    this.client.caller.calls.claims.watch(this.claim.token, this);
  }

  recall(): void {
    this.#onUnwanted?.(this);
  }

  revoke(reason: string): void {
    if (!this.isRevoked && this.#end) this.warn(`is revoked: ${reason}`);
    this.isRevoked = true;
    this.#onUnwanted?.(this);
    this.#controller.abort(new DOMException(`the run is revoked: ${reason}`, "AbortError"));
    // After a lost connection the handler may go on, since its `done` can still count.
    if (!this.#end || reason === "disconnected") return;
    const abandon = () => {
      this.warn("ignores `run.signal`, and is left running");
      this.#finish(Outcome.released());
    };
    this.#timers.push(after(reason === "halted" ? HALTED_SECONDS : REVOKED_SECONDS, abandon));
  }

  /** A promise cannot be stopped, so `end` is also called for a revoked handler that goes on. */
  run(handler: Handler, end: (outcome: Outcome) => void): void {
    this.#onUnwanted = undefined;
    this.#end = end;
    const { run_for } = this.claim.job;
    if (run_for != null) {
      // The coordinator's own revocation does not reach a caller that has reconnected.
      this.#timers.push(after(seconds(run_for) + REVOKED_SECONDS, () => this.revoke("run_for")));
    }
    callHandler(handler, this).then(
      (outcome) => this.#finish(outcome),
      () => this.#finish(Outcome.fail("it threw something that has no text")),
    );
  }

  onFailure(error: unknown): void {
    const stack = error instanceof Error ? (error.stack ?? "") : "";
    this.warn(`failed: ${showError(stack, this.claim.job)}`);
  }

  async send(field: string, json: string): Promise<boolean> {
    const { key, token } = this.claim;
    const call = `{"op":"checkpoint","key":"${key}","token":${token},"${field}":${json}}`;
    return (await this.client.caller.send(call).answer).status !== "stale";
  }

  /** Keeps trying through reconnects and elections, until the client is closed. */
  async report(outcome: Outcome): Promise<void> {
    this.#onUnwanted = undefined;
    const { caller } = this.client;
    const { whyDropped } = outcome;
    if (whyDropped)
      this.warn(`is done, but its result is dropped: ${showError(whyDropped, this.claim.job)}`);
    const send = (ending: Outcome) =>
      caller.send(ending.report(this.claim, this.isRevoked, this.notes.spent)).answer;
    try {
      const { status, message } = await send(outcome);
      if (message) this.warn(`has a fault in its report: ${message}`);
      if (status === "stale" && !this.isRevoked) this.warn("was taken over by another run");
    } catch (error) {
      if (hasCode(error, "closed")) throw error;
      // Without a report that is accepted, the job would stay running for good.
      await send(Outcome.fail(error));
    } finally {
      caller.calls.claims.end(this.claim.token);
    }
  }

  #finish(outcome: Outcome): void {
    const end = this.#end;
    this.#end = undefined;
    for (const timer of this.#timers) clearTimeout(timer);
    end?.(outcome);
  }

  warn(text: string): void {
    const { job, key } = this.claim;
    this.client.caller.log(`the job ${nameJob(job.url, key)} ${redact(text, job.url)}`);
  }
}
