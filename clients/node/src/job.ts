// A job as a queue of the user's own delivers it.

import { WarrenerError } from "./errors.js";
import { decode, encode, extend, withoutNulls } from "./json.js";
import type { Claim } from "./protocol.js";

export function readJob(text: string, queue: string): { job: Claim["job"]; text: string } {
  let job: Claim["job"] | undefined;
  try {
    job = decode(text) as typeof job;
  } catch {
    // The parser's own error quotes the body, which can hold a secret.
  }
  if (typeof job?.url !== "string") {
    throw new WarrenerError("bad_request", "a job is a JSON object with a `url`, in UTF-8");
  }
  if (job.ticket != null) return { job, text };
  // A job that its producer published has no ticket, so `start` must name its queue.
  const given = withoutNulls(text, "payload");
  return { job, text: job.queue == null ? extend(given, "queue", encode(queue)) : given };
}
