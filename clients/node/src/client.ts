// The client: one method per call.

import { Caller } from "./caller.js";
import { BATCH_CALLS } from "./calls.js";
import { guardDropped, hasCode, refuseUnknown, WarrenerError } from "./errors.js";
import { named } from "./job.js";
import { encode } from "./json.js";
import { showError } from "./log.js";
import { Outcome } from "./outcome.js";
import {
  type Amounts,
  type Answer,
  type Claim,
  type Duration,
  type Job,
  type Limits,
  type NewJob,
  type Quota,
  type Status,
  seconds,
  type WireAnswer,
} from "./protocol.js";
import { type ConnectOptions, readSettings } from "./settings.js";

const MOST_PENDING = 100_000;
const CHUNKS_AT_ONCE = 3;
const DEFAULT_WAIT_SECONDS = 60;
const REPEATABLE = ["take", "request", "result", "flow"];
const OUTAGES = ["unreachable", "no_coordinator", "denied", "closed"];

type Submitted = Answer<"accepted" | "duplicate">;

export type LaneOrKind = { lane: string } | { worker: string };

export interface Wait {
  /** How long the call may wait at the coordinator. Default: 60 s. */
  wait?: Duration;
}

/**
 * A connection to a namespace's coordinator. Concurrent calls travel in one message, unanswered
 * ones are sent again, and a lost connection is replaced.
 */
export class Client {
  /** @internal */
  readonly caller: Caller;

  private constructor(caller: Caller) {
    this.caller = caller;
  }

  /**
   * Connects to a broker, or to one of several nodes with commas between their URLs.
   * The default is `WARRENER_AMQP_URL`, else guest on localhost.
   */
  static async connect(url?: string, options: ConnectOptions = {}): Promise<Client> {
    return new Client(await Caller.open(readSettings(url, options)));
  }

  /** Disconnects, so that the process can exit. Calls then fail with `closed`. */
  close(): Promise<void> {
    return this.caller.close();
  }

  /** `accepted` or `duplicate`. Fails with `busy` if a `request` for the work outlasts `wait`. */
  async submit(given: NewJob, options: Wait = {}): Promise<Submitted> {
    const job = named(given);
    const answer = await this.#call<"accepted" | "duplicate" | "timeout">("submit", {
      ...options,
      job,
    });
    if (job !== given) answer.url = job.url;
    if (answer.status !== "timeout") return answer as Submitted;
    throw new WarrenerError("busy", "another caller is still enqueueing this work; submit again");
  }

  /**
   * Submits any number of jobs, and gives their answers in order. One that is refused does not
   * stop the others: the first such error is thrown at the end, with all the `answers`. With
   * `skip_over_budget`, a job that is over its lane's budget is left out, and is no error.
   */
  async submitAll(
    jobs: Iterable<NewJob>,
    { skip_over_budget, ...options }: Wait & { skip_over_budget?: boolean } = {},
  ): Promise<Submitted[]> {
    const submit = (job: NewJob) =>
      this.submit(job, options).catch((error: unknown) => {
        if (error instanceof WarrenerError && !OUTAGES.includes(error.code)) return error;
        throw error;
      });
    const all = [...jobs];
    const chunks: Promise<(Submitted | WarrenerError)[]>[] = [];
    for (let first = 0; first < all.length; first += BATCH_CALLS) {
      const chunk = Promise.all(all.slice(first, first + BATCH_CALLS).map(submit));
      chunk.catch(() => {}); // It is awaited later, unless an earlier one fails.
      chunks.push(chunk);
      // A few chunks at once keep the coordinator busy, unless other calls do that already.
      await chunks.at(this.caller.calls.size > MOST_PENDING / 10 ? -1 : -CHUNKS_AT_ONCE);
    }
    const answers = (await Promise.all(chunks))
      .flat()
      .filter((each) => !(skip_over_budget && hasCode(each, "over_budget")));
    const refusal = answers.find((answer) => answer instanceof WarrenerError);
    if (!refusal) return answers as Submitted[];
    throw Object.assign(new WarrenerError(refusal.code, refusal.message), { answers });
  }

  /** `done` with `result`, `dead` with `error`, `absent`, or `timeout` after `wait`. */
  result(job: Job, options: Wait = {}): Promise<Answer<"done" | "dead" | "absent" | "timeout">> {
    return this.#call("result", { ...options, job });
  }

  /** The work's `state`, and why it is in it. */
  inspect(job: Job): Promise<Answer<"ok">> {
    return this.#call("inspect", { job });
  }

  /** Makes an unfinished work absent, and revokes its runner. Gives the `state` that it had. */
  cancel(job: Job): Promise<Answer<"ok">> {
    return this.#call("cancel", { job });
  }

  /** Makes a work absent, finished or not, so that it can be submitted again. */
  forget(job: Job): Promise<Answer<"ok">> {
    return this.#call("forget", { job });
  }

  /** Accepts a dead job again, with new counters. */
  replay(job: Job): Promise<Answer<"ok">> {
    return this.#call("replay", { job });
  }

  /**
   * Ends the delay or backoff of a job, or of a lane's jobs, or submits a schedule's job. Gives
   * their `count`. Limits and pauses still hold.
   */
  runNow(what: { job: Job } | { lane: string } | { schedule: string }): Promise<Answer<"ok">> {
    return this.#call("run_now", what);
  }

  /**
   * Claims up to `count` (1) jobs of a kind as soon as any may start, and none after `wait`. Each
   * stays claimed until its `report`, or until this client's connection ends. `Worker` does all this.
   */
  async take<Payload = unknown>(
    worker = "default",
    options: Wait & { count?: number } = {},
  ): Promise<Claim<Payload>[]> {
    const take = async () => {
      const { runs = [] }: WireAnswer = await this.#call("take", { ...options, worker });
      for (const { job } of runs) if (job.previous_dropped) guardDropped(job, "previous");
      return runs as Claim<Payload>[];
    };
    return take().catch(async (error) => {
      if (!hasCode(error, "not_bound")) throw error;
      await this.caller.bind(String((await this.#call("declare", { worker })).queue));
      return take();
    });
  }

  /**
   * For a job from `take`: saves the `state` that its later runs get as `checkpoint`, and the
   * `progress` that `inspect` gives. `ok`, or `stale` if the claim has gone.
   */
  checkpoint(
    { key, token }: Claim,
    fields: { state?: unknown; progress?: unknown },
  ): Promise<Answer<"ok" | "stale">> {
    return this.#call("checkpoint", { ...fields, key, token });
  }

  /**
   * Says how the run of a job from `take` ended, and what it has really `spent` of its quotas.
   * `ok`, or `stale` if the claim had gone.
   */
  async report(
    claim: Claim,
    outcome: Outcome,
    { spent, ...unknown }: { spent?: Amounts } = {},
  ): Promise<Answer<"ok" | "stale">> {
    refuseUnknown(unknown);
    if (!(outcome instanceof Outcome))
      throw new TypeError("expected an outcome, like `Outcome.done()`");
    const { caller } = this;
    const report = outcome.report(claim, !caller.calls.claims.holds(claim.token), spent);
    if (outcome.whyDropped)
      caller.log(
        `the result of ${claim.key} is dropped: ${showError(outcome.whyDropped, claim.job)}`,
      );
    const answer = await caller.send(report, { timeout: caller.timeout }).answer;
    caller.calls.claims.end(claim.token);
    return answer as Answer<"ok" | "stale">;
  }

  /**
   * Asks for the right to publish a job yourself: `granted` with a `token`, `duplicate` or
   * `timeout`. After `granted`, say `queued` or `release`.
   */
  request(job: Job, options: Wait = {}): Promise<Answer<"granted" | "duplicate" | "timeout">> {
    return this.#call("request", { ...options, job });
  }

  /** Says that the broker has confirmed a job that you published. */
  queued(job: Job, token: number): Promise<Answer<"ok">> {
    return this.#call("queued", { job, token }).finally(() => this.caller.calls.claims.end(token));
  }

  /** Passes a granted request to the next in line. */
  release(job: Job, token: number): Promise<Answer<"ok" | "stale">> {
    this.caller.calls.claims.end(token);
    return this.#call("release", { job, token });
  }

  /** Says that a job from a queue of your own is done: `ok`, or `stale` for an old token. */
  done(
    job: Job,
    options: { token?: number; result?: unknown } = {},
  ): Promise<Answer<"ok" | "stale">> {
    const { token } = options;
    const forgetClaim = () => token !== undefined && this.caller.calls.claims.end(token);
    const outcome = Outcome.done(options.result);
    if (outcome.whyDropped)
      this.caller.log(
        `a job is done, but its result is dropped: ${showError(outcome.whyDropped, job)}`,
      );
    const { result, result_dropped } = outcome.fields;
    const fields = { result_dropped, ...options, result, job };
    return this.#call<"ok" | "stale">("done", fields).finally(forgetClaim);
  }

  /**
   * Sets a lane's limits. One that ends in `*`, such as `tenant:*`, holds the defaults for that
   * prefix. A kind, given as `{ worker }`, takes `rate`, `burst` and `concurrency`.
   */
  limit(what: string | LaneOrKind, limits: Limits): Promise<Answer<"ok">> {
    return this.#call("limit", {
      ...limits,
      ...(typeof what === "string" ? { lane: what } : what),
    });
  }

  /** Makes or changes a limit that jobs of any lanes and kinds share, by their `quotas`. */
  quota(name: string, quota: Quota): Promise<Answer<"ok">> {
    return this.#call("quota", { ...quota, name });
  }

  /** Removes a quota. The jobs that name it are no longer held by it. */
  removeQuota(name: string): Promise<Answer<"ok">> {
    return this.#call("remove_quota", { name });
  }

  /**
   * Starts no job of a lane, a kind or a quota `for` so long, or until `resume`. Lane `*` is every
   * job.
   */
  pause(what: (LaneOrKind | { quota: string }) & { for?: Duration }): Promise<Answer<"ok">> {
    return this.#call("pause", what);
  }

  /** Ends a pause, even one that a 429 began. */
  resume(what: LaneOrKind | { quota: string }): Promise<Answer<"ok">> {
    return this.#call("resume", what);
  }

  /** Cancels each unfinished job of a lane, and gives their `count`. */
  cancelLane(lane: string): Promise<Answer<"ok">> {
    return this.#call("cancel_lane", { lane });
  }

  /** Runs up to 10,000 jobs in turn, and then `then`. `accepted`, or `duplicate` by its id. */
  async chain(id: string, jobs: NewJob[], options: { then?: NewJob } = {}): Promise<Submitted> {
    return this.#call("chain", { ...options, id, ...members(jobs, options.then) });
  }

  /**
   * Runs up to 10,000 jobs at once, and `then` when all have ended. While it is `open`, later calls
   * add members. `auto_close` leaves it open until it has members and all have ended.
   */
  async group(
    id: string,
    jobs: NewJob[],
    options: { then?: NewJob; open?: boolean; auto_close?: boolean } = {},
  ): Promise<Submitted> {
    return this.#call("group", {
      open: options.auto_close,
      ...options,
      id,
      ...members(jobs, options.then),
    });
  }

  /**
   * A chain's or a group's `state` and `counts`. With `wait`, it answers once the flow has ended,
   * or else `timeout`.
   */
  flow(id: string): Promise<Answer<"ok">>;
  flow(id: string, options: { wait: Duration }): Promise<Answer<"ok" | "timeout">>;
  flow(id: string, options: Wait = {}): Promise<Answer<"ok" | "timeout">> {
    return this.#call("flow", { ...options, id });
  }

  /** Runs a flow's dead members again, and then its callback. A chain goes on from its dead step. */
  retryFlow(id: string): Promise<Answer<"ok">> {
    return this.#call("retry_flow", { id });
  }

  /** A page of a flow's members, as `items`. Its `cursor` is the `after` of the next page. */
  members(id: string, options: { after?: string; count?: number } = {}): Promise<Answer<"ok">> {
    return this.#call("members", { ...options, id });
  }

  /** Ends a flow without its callback, and cancels the jobs that only it wants. */
  cancelFlow(id: string): Promise<Answer<"ok">> {
    return this.#call("cancel_flow", { id });
  }

  /** Frees the id of a flow that has ended. */
  forgetFlow(id: string): Promise<Answer<"ok">> {
    return this.#call("forget_flow", { id });
  }

  /** Submits the job at each tick, and gives the `next`. The same name replaces it. */
  schedule(
    name: string,
    job: Job,
    when: { cron: string; zone?: string } | { every: Duration },
  ): Promise<Answer<"ok">> {
    return this.#call("schedule", { ...when, name, job });
  }

  /** Removes a schedule. */
  unschedule(name: string): Promise<Answer<"ok">> {
    return this.#call("unschedule", { name });
  }

  /** The `version` and `epoch` of the coordinator that leads. */
  ping(): Promise<Answer<"ok">> {
    return this.#call("ping", {});
  }

  /** `states`: how many works are in each. */
  stats(): Promise<Answer<"ok">> {
    return this.#call("stats", {});
  }

  async #call<Of extends Status = "ok">(
    op: string,
    fields: Wait & Record<string, unknown>,
  ): Promise<Answer<Of>> {
    if (this.caller.calls.size >= MOST_PENDING) {
      throw new WarrenerError("busy", "100,000 calls await an answer; await some, or submitAll");
    }
    const wait = (fields.wait && seconds(fields.wait)) || DEFAULT_WAIT_SECONDS;
    const options = {
      timeout: this.caller.timeout,
      wait,
      alone: op === "members",
      isRepeatable: REPEATABLE.includes(op),
    };
    const answer = await this.caller.send(encode({ ...fields, op }), options).answer;
    for (const holder of answer.items ?? [answer]) {
      if (holder.result_dropped) guardDropped(holder, "result");
    }
    return answer as Answer<Of>;
  }
}

function members(jobs: NewJob[], callback: NewJob | undefined): { jobs: Job[]; then?: Job } {
  // biome-ignore lint/suspicious/noThenProperty: it is the protocol's field, and no function.
  return { jobs: Array.from(jobs, named), then: callback && named(callback) };
}
