// Consumes a queue of the user's own for a worker, and says `start` for each delivery.

import type { Caller, Delivery } from "./caller.js";
import { hasCode, WarrenerError } from "./errors.js";
import { readJob } from "./job.js";
import { redact } from "./log.js";
import type { Claim } from "./protocol.js";
import type { Slots } from "./slots.js";
import { after } from "./timing.js";

// A delivery that has waited this long for a slot is requeued for another worker.
const SLOT_WAIT_MS = 1_000;
const POLL_SECONDS = 0.25;
const FULL_SECONDS = 1;
// A long job is acked while it runs, to stay within the broker's ack timeout. If the worker then
// dies, the coordinator publishes the job again, which takes a second longer than a redelivery.
const EARLY_ACK_SECONDS = 30;
// If the connection ends, the broker requeues the delivery for someone else to start.
const START = { endsWithCaller: true, isRepeatable: true };

export class QueueConsumer {
  /** How many deliveries have a slot. */
  #busy = 0;

  constructor(
    private readonly caller: Caller,
    private readonly slots: Slots,
    private readonly queue: string,
  ) {}

  /** Returns once the slots have closed and emptied. Throws what no retry would mend. */
  async run(): Promise<void> {
    const { slots } = this;
    while (slots.isOpen) {
      try {
        await this.#subscribe();
      } catch (error) {
        if (slots.isOpen && !hasCode(error, "unreachable")) throw error;
        await slots.changes.until(() => !slots.isOpen, POLL_SECONDS);
      }
      await slots.changes.until(() => this.#hasRoom || !slots.isOpen);
    }
    await slots.changes.until(() => this.#busy === 0);
  }

  get #hasRoom(): boolean {
    return this.slots.takesJobs && this.#busy < this.slots.count;
  }

  /** One subscription, which ends when the slots close or leave a delivery waiting. */
  async #subscribe(): Promise<void> {
    const { slots } = this;
    const waiting: { delivery: Delivery; since: number }[] = [];
    let ended: WarrenerError | undefined;
    const cancel = this.caller.consume(this.queue, slots.count, {
      deliver: (delivery) => {
        if (this.#hasRoom && waiting.length === 0) this.#work(delivery);
        else waiting.push({ delivery, since: performance.now() });
      },
      end(cause) {
        ended = cause;
        slots.changes.notify();
      },
    });
    const isOver = () => ended || !slots.isOpen;
    while (!isOver() && performance.now() - (waiting[0]?.since ?? Infinity) < SLOT_WAIT_MS) {
      await slots.changes.until(() => isOver() || (waiting[0] && this.#hasRoom), POLL_SECONDS);
      while (!ended && waiting[0] && this.#hasRoom) {
        this.#work(waiting[0].delivery);
        waiting.shift();
      }
    }
    cancel();
    for (const { delivery } of waiting) delivery.settle("requeue");
    if (ended) throw ended;
  }

  async #work(delivery: Delivery): Promise<void> {
    this.#busy++;
    let namesAnotherQueue = false;
    try {
      const { job, text } = readJob(delivery.text, this.queue);
      namesAnotherQueue = (job.queue ?? this.queue) !== this.queue;
      const grant = await this.#start(text);
      if (grant) {
        const timer = after(EARLY_ACK_SECONDS, () => delivery.settle("ack"))?.unref();
        await new Promise<void>((reported) => this.slots.add([{ ...grant, job, text }], reported));
        clearTimeout(timer);
      }
      delivery.settle("ack");
    } catch (error) {
      if (
        hasCode(error, "bad_request", "too_large") ||
        (namesAnotherQueue && hasCode(error, "queue_not_allowed"))
      ) {
        this.caller.log(`a delivery is rejected: ${redact(error.message, "")}`);
        delivery.settle("reject");
      } else {
        // The job is sound. Any other refusal would meet every job of the queue.
        delivery.settle("requeue");
        if (this.slots.isOpen && !hasCode(error, "unreachable")) this.slots.close(error);
      }
    }
    this.#busy--;
    this.slots.changes.notify();
  }

  /** Gives nothing if the job must not run now: it is finished, running elsewhere, or held. */
  async #start(job: string): Promise<Omit<Claim, "job"> | undefined> {
    const { slots } = this;
    for (;;) {
      try {
        const answer = await slots.ask(`{"op":"start","job":${job}}`, START);
        if (answer.status === "run") return answer as Omit<Claim, "job">;
        if (answer.status === "skip" || answer.status === "held") return undefined;
        throw new WarrenerError(
          "unknown",
          `\`start\` got \`${answer.status}\`; update this client`,
        );
      } catch (error) {
        if (!hasCode(error, "full")) throw error;
        if (await slots.changes.until(() => !slots.isOpen, FULL_SECONDS)) throw error;
      }
    }
  }
}
