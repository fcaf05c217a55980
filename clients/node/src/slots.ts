// A worker's slots. Each takes a delivery, asks to start it, runs it, reports, and acks.

import type { Delivery } from "./caller.js";
import type { Call, CallOptions } from "./calls.js";
import type { Client } from "./client.js";
import { hasCode, WarrenerError } from "./errors.js";
import { type DeliveredJob, readJob } from "./job.js";
import { extend } from "./json.js";
import { redact } from "./log.js";
import { Outcome } from "./outcome.js";
import { type ErrorCode, type Grant, isGrant, type WireAnswer } from "./protocol.js";
import type { Handler } from "./run.js";
import { Running } from "./running.js";
import { Condition } from "./timing.js";

const CRASHES_TO_RUN_ALONE = 2;
const RETRY_SECONDS = 1;
// A `start` that is granted after the client has closed would count as a crash.
const LAST_ANSWER_SECONDS = 3;

export class Slots {
  readonly changes = new Condition();
  isOpen = true;
  busy = 0;
  readonly count: number;
  /** Why they closed by themselves. */
  error: unknown;
  readonly #client: Client;
  readonly #handler: Handler;
  readonly #asking = new Set<Call>();
  readonly #running = new Set<Running>();
  /** A job that several workers died on runs alone, so that its next crash hits no other. */
  #alone: Delivery | undefined;

  constructor(client: Client, count: number, handler: Handler) {
    this.#client = client;
    this.count = count;
    this.#handler = handler;
  }

  get hasRoom(): boolean {
    return this.isOpen && !this.#alone && this.busy < this.count;
  }

  close(error?: unknown): void {
    this.isOpen = false;
    this.error ??= error;
    for (const call of this.#asking) call.timeout = Math.min(call.timeout, LAST_ANSWER_SECONDS);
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
    this.#asking.add(call);
    return call.answer.finally(() => this.#asking.delete(call));
  }

  async fill(delivery: Delivery, queue: string): Promise<void> {
    this.busy++;
    let job: DeliveredJob | undefined;
    try {
      job = readJob(delivery.text, queue);
      await this.#work(job, delivery);
      delivery.settle("ack");
    } catch (error) {
      this.#giveUp(delivery, error, (job?.fields.queue ?? queue) !== queue);
    }
    this.busy--;
    if (this.#alone === delivery) this.#alone = undefined;
    this.changes.notify();
  }

  #giveUp(delivery: Delivery, error: unknown, namesAnotherQueue: boolean): void {
    const faults: ErrorCode[] = ["bad_request", "too_large"];
    if (namesAnotherQueue) faults.push("queue_not_allowed");
    if (hasCode(error, ...faults)) {
      this.#client.caller.log(`a delivery is rejected: ${redact(error.message, "")}`);
      delivery.settle("reject");
      return;
    }
    // The job is sound. Any other refusal would meet every job of the queue.
    delivery.settle("requeue");
    if (this.isOpen && !hasCode(error, "unreachable")) this.close(error);
  }

  async #work(job: DeliveredJob, delivery: Delivery): Promise<void> {
    let grant = await this.#start(job);
    if (grant && mustRunAlone(grant) && job.fields.run_for && !this.#alone && this.busy > 1) {
      // Waiting with the claim would use up the job's `run_for`.
      this.#alone = delivery;
      await new Running(this.#client, job, grant, delivery).report(Outcome.released());
      delivery.settle("ack");
      await this.changes.until(() => this.busy === 1 || !this.isOpen);
      grant = this.isOpen ? await this.#start(job) : undefined;
    }
    if (!grant) return;

    const running = new Running(this.#client, job, grant, delivery);
    const hasTurn = !mustRunAlone(grant) || (await this.#waitUntilAlone(delivery, running));
    const mayRun = hasTurn && this.isOpen && !running.isRevoked;
    this.#running.add(running);
    const outcome = mayRun ? await running.run(this.#handler) : Outcome.released();
    this.#running.delete(running);
    if (!this.isOpen) this.changes.notify();
    await running.report(outcome);
  }

  /** Gives nothing if the job must not run now: it is finished, running elsewhere, or held. */
  async #start(job: DeliveredJob): Promise<Grant | undefined> {
    for (;;) {
      try {
        // If the connection ends, the broker requeues the delivery for someone else to start.
        const start = extend('{"op":"start"}', "job", job.text);
        const answer = await this.ask(start, { endsWithCaller: true });
        if (isGrant(answer)) return answer;
        if (answer.status === "skip" || answer.status === "held") return undefined;
        throw new WarrenerError(
          "unknown",
          `\`start\` got \`${answer.status}\`; update this client`,
        );
      } catch (error) {
        if (!hasCode(error, "full")) throw error;
        if (await this.changes.until(() => !this.isOpen, RETRY_SECONDS)) throw error;
      }
    }
  }

  async #waitUntilAlone(delivery: Delivery, running: Running): Promise<boolean> {
    // Two such jobs must not wait together: a crash by one would count against both.
    this.#alone ??= delivery;
    if (this.#alone !== delivery) return false;
    const isOver = () => this.busy === 1 || !this.isOpen || running.isRevoked;
    while (!(await this.changes.until(isOver, RETRY_SECONDS)));
    return true;
  }
}

function mustRunAlone(grant: Grant): boolean {
  return (grant.crashes ?? 0) >= CRASHES_TO_RUN_ALONE;
}
