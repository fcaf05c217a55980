// A job that has its claim: its handler, its revocation, and its report.

import type { Delivery } from "./caller.js";
import type { Client } from "./client.js";
import { hasCode } from "./errors.js";
import type { DeliveredJob } from "./job.js";
import { nameJob, redact } from "./log.js";
import { Outcome } from "./outcome.js";
import { type Grant, seconds } from "./protocol.js";
import { callHandler, type Handler } from "./run.js";
import { after } from "./timing.js";

// A long job is acked while it runs, to stay within the broker's ack timeout. If the worker then
// dies, the coordinator publishes the job again, which takes a second longer than a redelivery.
const EARLY_ACK_SECONDS = 30;
/** How long a revoked handler is waited for. The coordinator delays the next run by 5 s. */
const REVOKED_SECONDS = 3.75;
/** The same after a halt, which by default begins 5 s before Kubernetes kills the process. */
const HALTED_SECONDS = 2;

export class Running {
  isRevoked = false;
  readonly #client: Client;
  readonly #job: DeliveredJob;
  readonly #grant: Grant;
  readonly #revocation = new AbortController();
  readonly #timers: (NodeJS.Timeout | undefined)[] = [];
  /** Set while the handler runs. */
  #abandon: (() => void) | undefined;

  constructor(client: Client, job: DeliveredJob, grant: Grant, delivery: Delivery) {
    this.#client = client;
    this.#job = job;
    this.#grant = grant;
    this.#timers.push(after(EARLY_ACK_SECONDS, () => delivery.settle("ack"))?.unref());
    client.caller.calls.claims.watch(grant.token, (reason) => this.revoke(reason));
  }

  revoke(reason: string): void {
    if (!this.isRevoked && this.#abandon) this.#warn(`is revoked: ${reason}`);
    this.isRevoked = true;
    this.#revocation.abort(new DOMException(`the run is revoked: ${reason}`, "AbortError"));
    // After a lost connection the handler may go on, since its `done` can still count.
    if (this.#abandon && reason !== "disconnected") {
      this.#timers.push(
        after(reason === "halted" ? HALTED_SECONDS : REVOKED_SECONDS, this.#abandon),
      );
    }
  }

  /** A promise cannot be stopped, so a revoked handler that goes on is no longer waited for. */
  async run(handler: Handler): Promise<Outcome> {
    // The coordinator's own revocation does not reach a caller that has reconnected.
    const overdue = seconds(this.#job.fields.run_for) + REVOKED_SECONDS;
    this.#timers.push(after(overdue, () => this.revoke("run_for")));
    const outcome = await new Promise<Outcome>((resolve) => {
      this.#abandon = () => {
        this.#warn("ignores `run.signal`, and is left running");
        resolve(Outcome.released());
      };
      callHandler(handler, {
        job: this.#job.fields,
        grant: this.#grant,
        revocation: this.#revocation,
        isRevoked: () => this.isRevoked,
        client: () => this.#client,
        onFailure: (error) => this.#warn(`failed: ${error instanceof Error ? error.stack : ""}`),
      }).then(resolve, () => resolve(Outcome.fail("it threw something that has no text")));
    });
    this.#abandon = undefined;
    return outcome;
  }

  /** Keeps trying through reconnects and elections, until the client is closed. */
  async report(outcome: Outcome): Promise<void> {
    for (const timer of this.#timers) clearTimeout(timer);
    const { whyDropped } = outcome;
    if (whyDropped) this.#warn(`is done, but its result is dropped: ${whyDropped}`);
    const { caller } = this.#client;
    const { token } = this.#grant;
    const send = async (ending: Outcome) => caller.send(ending.report(this.#job, token)).answer;
    try {
      const answer = await send(outcome).catch((error) => {
        if (hasCode(error, "closed")) throw error;
        // Without a report that is accepted, the job would stay running for good.
        return send(Outcome.fail(error));
      });
      if (answer.status === "stale" && !this.isRevoked) this.#warn("was taken over by another run");
    } finally {
      caller.calls.claims.end(token);
    }
  }

  #warn(text: string): void {
    const { url } = this.#job.fields;
    this.#client.caller.log(`the job ${nameJob(url, this.#grant.key)} ${redact(text, url)}`);
  }
}
