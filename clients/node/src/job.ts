// A job as its queue delivers it.

import { WarrenerError } from "./errors.js";
import { decode, encode, extend, withoutNulls } from "./json.js";
import type { Counts, Job } from "./protocol.js";

/** What the coordinator adds to a job. */
export interface Added {
  ticket?: string;
  previous?: unknown;
  previous_dropped?: boolean;
  flow?: Counts & { id: string };
}

export interface DeliveredJob {
  fields: Job & Added;
  /** What goes back to the coordinator. Writing `fields` again could round a number. */
  text: string;
}

export function readJob(text: string, queue: string): DeliveredJob {
  let fields: DeliveredJob["fields"] | undefined;
  try {
    fields = decode(text) as typeof fields;
  } catch {
    // The parser's own error quotes the body, which can hold a secret.
  }
  if (typeof fields?.url !== "string") {
    throw new WarrenerError("bad_request", "a job is a JSON object with a `url`, in UTF-8");
  }
  if (fields.ticket != null) return { fields, text };
  // A job that its producer published has no ticket, so `start` must name its queue.
  const given = withoutNulls(text, "payload");
  return { fields, text: fields.queue == null ? extend(given, "queue", encode(queue)) : given };
}
