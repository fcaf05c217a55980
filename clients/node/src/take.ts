// Takes a kind's jobs from the leader, for as long as a worker's slots are open.

import { setImmediate as nextTurn } from "node:timers/promises";
import type { Caller } from "./caller.js";
import { hasCode } from "./errors.js";
import { encode } from "./json.js";
import type { Slots } from "./slots.js";

const MOST_RUNS = 1_000;
const RETRY_SECONDS = 0.25;
const LONG_RETRY_SECONDS = 1;
// The next caller has to bind its own reply queue.
const TAKE = { endsWithCaller: true, isRepeatable: true };

/** Returns once the slots have closed, and no run is on its way. Throws what no retry would mend. */
export async function takeJobs(caller: Caller, slots: Slots, kind: string): Promise<void> {
  const withdrawal = encode({ op: "take", worker: kind, count: 0 });
  // This makes the open `take` answer. If it is lost, the caller's end has the same effect.
  slots.closed.then(() => slots.ask(withdrawal, { endsWithCaller: true })).catch(() => {});
  let hasWarned = false;
  while (slots.isOpen) {
    try {
      // Runs travel through their kind's exchange, so the broker's permissions say who sees them.
      const { queue } = await slots.ask(encode({ op: "declare", worker: kind }));
      await caller.bind(String(queue));
      await takeWhileBound(slots, kind);
    } catch (error) {
      // In a rolling upgrade, an older coordinator may lead for a while.
      const mayBeOld = hasCode(error, "not_found") || String(error).includes("unknown op");
      const isPassing = mayBeOld || hasCode(error, "unreachable", "not_bound", "full");
      if (slots.isOpen && !isPassing) throw error;
      if (mayBeOld && !hasWarned)
        caller.log("no job can be taken until the coordinator is upgraded");
      hasWarned = mayBeOld;
      const pause = mayBeOld || hasCode(error, "full") ? LONG_RETRY_SECONDS : RETRY_SECONDS;
      await slots.changes.until(() => !slots.isOpen, pause);
    }
  }
}

async function takeWhileBound(slots: Slots, worker: string): Promise<void> {
  /** How many runs had ended when the leader last had no job to give early. */
  let runsAtRefusal = -1;
  const wanted = () => {
    if (!slots.takesJobs) return undefined;
    const { free, pace } = slots;
    const ahead = pace.wantedEarly;
    const count = Math.min(free + ahead, MOST_RUNS);
    const isWorthIt = free > 0 || (count > 0 && count >= ahead / 2 && pace.runs > runsAtRefusal);
    return isWorthIt ? { count, early: Math.max(0, count - Math.max(0, free)) } : undefined;
  };
  while (slots.isOpen) {
    await slots.changes.until(() => !slots.isOpen || wanted());
    // The other jobs that end in this turn free their slots too, and all reports share the message.
    await nextTurn();
    const amounts = wanted();
    if (!amounts) continue;
    const { runs = [] } = await slots.ask(encode({ op: "take", worker, ...amounts }), TAKE);
    if (runs.length === 0) runsAtRefusal = slots.pace.runs;
    slots.add(runs);
  }
}
