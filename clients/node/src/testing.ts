// Runs a handler with no broker, for its tests.

import { createHash } from "node:crypto";
import type { Client } from "./client.js";
import { refuseUnknown } from "./errors.js";
import { type Added, readJob } from "./job.js";
import { encode } from "./json.js";
import type { Outcome } from "./outcome.js";
import type { Job } from "./protocol.js";
import { callHandler, type Handler } from "./run.js";

export interface MadeUpRun {
  attempt?: number;
  crashes?: number;
  /** Abort it to revoke the run. */
  signal?: AbortSignal;
  /** Stands in for the worker's client. Without it, reading `run.client` throws. */
  client?: Partial<Client>;
}

/**
 * Runs a handler once on a made-up job, and gives the outcome that a worker would report. The job
 * passes through JSON, as a real one does, and may have a `previous` or a `flow`.
 */
export async function runHandler<Payload>(
  handler: Handler<Payload>,
  job: Job<Payload> & Added,
  options: MadeUpRun = {},
): Promise<Outcome> {
  const { attempt, crashes, signal = new AbortController().signal, client, ...unknown } = options;
  refuseUnknown(unknown);
  const key = createHash("sha256").update(encode([job.worker, job.processor, job.url]));
  return callHandler(handler as Handler, {
    job: readJob(encode(job), "").fields,
    grant: { status: "run", key: key.digest("hex"), token: 1, acceptance: 1, attempt, crashes },
    revocation: { signal },
    isRevoked: () => signal.aborted,
    client: () => {
      if (client) return client as Client;
      throw new TypeError("this run is made up; give `runHandler` a `client` to stand in");
    },
    onFailure: () => {},
  });
}
