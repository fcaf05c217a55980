// What a handler is given, and what its ending means.

import type { Client } from "./client.js";
import { guardDropped } from "./errors.js";
import { Outcome } from "./outcome.js";
import type { Claim, Counts } from "./protocol.js";

/** One run of a job. */
export interface Run<Payload = unknown> {
  /** The job's `url`, as it was submitted. */
  readonly url: string;
  /** What is to be done to it, or "" if the job does not say. */
  readonly processor: string;
  /** The job's payload, in which an integer past 2^53 is a `bigint`. Its type is not checked. */
  readonly payload: Payload;
  /** In a chain, the result of the step before. Throws when it is read, if that was dropped. */
  readonly previous: unknown;
  readonly previous_dropped: boolean;
  /** In a flow's callback, that flow, and how its members ended. */
  readonly flow: (Counts & { id: string }) | undefined;
  /** The W3C trace context of the job's producer, if it gave one. */
  readonly traceparent: string | undefined;
  readonly tracestate: string | undefined;
  /** The work's SHA-256, in hex. */
  readonly key: string;
  /** Greater than every earlier run's, so a store can refuse the writes of an older one. */
  readonly token: number;
  /** The same for all runs of one accepted job. With `key`, it makes an idempotency key. */
  readonly ticket: string;
  /** One more than the job's failures so far. */
  readonly attempt: number;
  /** How many workers have died while they ran it. */
  readonly crashes: number;
  /** Aborts when the claim is revoked, the connection is lost, or the worker halts. */
  readonly signal: AbortSignal;
  /** The worker's client, to submit more jobs with. */
  readonly client: Client;
}

/** Returns the job's result or an `Outcome`, or a promise of either. */
export type Handler<Payload = unknown> = (run: Run<Payload>) => unknown;

export interface RunContext {
  readonly claim: Claim;
  readonly signal: AbortSignal;
  readonly isRevoked: boolean;
  readonly client: Client;
  onFailure(error: unknown): void;
}

export async function callHandler(handler: Handler, context: RunContext): Promise<Outcome> {
  const { claim } = context;
  const { job } = claim;
  let hasReadSignal = false;
  const run: Run = {
    url: job.url,
    processor: job.processor ?? "",
    payload: job.payload,
    previous: job.previous,
    previous_dropped: job.previous_dropped === true,
    flow: job.flow ?? undefined,
    traceparent: job.traceparent ?? undefined,
    tracestate: job.tracestate ?? undefined,
    key: claim.key,
    token: claim.token,
    // A job that its producer published has no ticket, and gets a number in its place.
    ticket: String(job.ticket ?? claim.acceptance),
    attempt: claim.attempt ?? 1,
    crashes: claim.crashes ?? 0,
    get signal() {
      hasReadSignal = true;
      return context.signal;
    },
    get client() {
      return context.client;
    },
  };
  if (run.previous_dropped) guardDropped(run, "previous");
  try {
    const returned = await handler(run);
    if (returned instanceof Outcome) return returned;
    // A handler that saw the signal may have returned with its work half done.
    return hasReadSignal && context.isRevoked ? Outcome.released() : Outcome.done(returned);
  } catch (error) {
    if (context.isRevoked) return Outcome.released();
    context.onFailure(error);
    return Outcome.fail(error);
  }
}
