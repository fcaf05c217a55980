// Consumes a worker's queue for as long as its slots have room.

import type { Caller, Delivery } from "./caller.js";
import { hasCode, type WarrenerError } from "./errors.js";
import { encode } from "./json.js";
import type { Slots } from "./slots.js";

// A delivery that has waited this long for a slot is requeued for another worker.
const SLOT_WAIT_MS = 1_000;
const POLL_SECONDS = 0.25;

export interface Source {
  kind: string;
  /** A queue of the user's own, in place of the kind's. */
  queue: string | undefined;
  prefetch: number;
}

/** Returns once the slots have closed. Throws what no retry would mend. */
export async function takeJobs(caller: Caller, slots: Slots, source: Source): Promise<void> {
  const declare = async () => {
    const answer = await slots.ask(encode({ op: "declare", worker: source.kind }));
    return String(answer.queue);
  };
  while (slots.isOpen) {
    try {
      await consume(caller, slots, source.queue ?? (await declare()), source.prefetch);
    } catch (error) {
      const wasDeleted = hasCode(error, "not_found") && source.queue === undefined;
      if (slots.isOpen && !wasDeleted && !hasCode(error, "unreachable")) throw error;
      await slots.changes.until(() => !slots.isOpen, POLL_SECONDS);
    }
    await slots.changes.until(() => slots.hasRoom || !slots.isOpen);
  }
}

/** One subscription, which ends when the slots close or leave a delivery waiting. */
async function consume(caller: Caller, slots: Slots, queue: string, prefetch: number) {
  if (!slots.isOpen) return;
  const waiting: { delivery: Delivery; since: number }[] = [];
  let ended: WarrenerError | undefined;
  const cancel = caller.consume(queue, prefetch, {
    deliver(delivery) {
      if (slots.hasRoom && waiting.length === 0) slots.fill(delivery, queue);
      else waiting.push({ delivery, since: performance.now() });
    },
    end(cause) {
      ended = cause;
      slots.changes.notify();
    },
  });
  const isOver = () => ended || !slots.isOpen;
  while (!isOver() && performance.now() - (waiting[0]?.since ?? Infinity) < SLOT_WAIT_MS) {
    await slots.changes.until(() => isOver() || (waiting[0] && slots.hasRoom), POLL_SECONDS);
    while (!ended && waiting[0] && slots.hasRoom) {
      slots.fill(waiting[0].delivery, queue);
      waiting.shift();
    }
  }
  cancel();
  for (const { delivery } of waiting) delivery.settle("requeue");
  if (ended) throw ended;
}
