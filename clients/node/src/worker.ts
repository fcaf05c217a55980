// The worker, and its two ways to stop.

import { hostname } from "node:os";
import type { Client } from "./client.js";
import { QueueConsumer } from "./consume.js";
import { refuseUnknown } from "./errors.js";
import { encode } from "./json.js";
import { type Duration, seconds } from "./protocol.js";
import type { Handler } from "./run.js";
import { Slots } from "./slots.js";
import { takeJobs } from "./take.js";

const MOST_CONCURRENCY = 10_000;
const LAST_REPORT_SECONDS = 1;
const HELLO_MS = 10_000;
const SIGNALS = ["SIGINT", "SIGTERM"];

export interface WorkerOptions {
  /** How many jobs run at once, up to 10,000. Default: 1. */
  concurrency?: number;
  /** How long `close` waits for running jobs before it halts. Default: 25 s. */
  close_for?: Duration;
  /** Whether the first SIGTERM or Ctrl-C closes it, and the second halts it. Default: true. */
  signals?: boolean;
  /** A queue of your own to take jobs from, which the coordinator's `--allow-queue` must allow. */
  queue?: string;
}

/** Runs the jobs of one kind. */
export class Worker {
  readonly #client: Client;
  readonly #kind: string;
  readonly #queue: string | undefined;
  readonly #concurrency: number;
  readonly #closeFor: number;
  readonly #signals: boolean;
  #slots: Slots | undefined;
  #isClosed = false;
  #isHalted = false;

  /** `kind` is the `worker` of the jobs that it takes. */
  constructor(client: Client, kind = "default", options: WorkerOptions = {}) {
    const { concurrency = 1, close_for = 25, signals = true, queue, ...unknown } = options;
    refuseUnknown(unknown);
    if (!client?.caller) throw new TypeError("expected a client; write `await Client.connect()`");
    if (!Number.isInteger(concurrency) || concurrency < 1 || concurrency > MOST_CONCURRENCY) {
      throw new TypeError("`concurrency` is a whole number from 1 to 10,000");
    }
    this.#closeFor = seconds(close_for);
    if (Number.isNaN(this.#closeFor)) throw new TypeError('`close_for` is seconds, or like "1m"');
    this.#client = client;
    this.#kind = kind;
    this.#queue = queue;
    this.#concurrency = concurrency;
    this.#signals = signals;
  }

  /**
   * Calls `handler` for each job, until the worker is closed or halted. It outlasts the loss of
   * the broker or the coordinator, and fails only for what no retry would mend.
   */
  async run<Payload = unknown>(handler: Handler<Payload>): Promise<void> {
    if (typeof handler !== "function") throw new TypeError("`run` takes a function");
    if (this.#slots) throw new TypeError("a Worker runs once; make another");
    const slots = new Slots(this.#client, this.#concurrency, handler as Handler);
    this.#slots = slots;
    if (this.#isClosed) return;

    const stop = () => (this.#isClosed ? this.halt() : this.close());
    for (const signal of this.#signals ? SIGNALS : []) process.on(signal, stop);
    const hello = () => this.#sayHello(slots);
    const greeter = setInterval(hello, HELLO_MS).unref();
    hello();
    let isClaiming = true;
    this.#claimJobs(slots).then(() => {
      isClaiming = false;
      slots.changes.notify();
    });
    const isIdle = () => !isClaiming && slots.unreported === 0;
    await slots.closed;
    await slots.changes.until(() => isIdle() || this.#isHalted, this.#closeFor);
    await slots.halt();
    await slots.changes.until(isIdle, LAST_REPORT_SECONDS);
    if (slots.unreported > 0) {
      this.#client.caller.log(
        `stopping with ${slots.unreported} jobs unreported, which may run again`,
      );
    }
    clearInterval(greeter);
    for (const signal of SIGNALS) process.off(signal, stop);
    if (slots.error) throw slots.error;
  }

  /** Ends once the slots have closed, and no claim is on its way. */
  async #claimJobs(slots: Slots): Promise<void> {
    const { caller } = this.#client;
    try {
      if (this.#queue === undefined) await takeJobs(caller, slots, this.#kind);
      else await new QueueConsumer(caller, slots, this.#queue).run();
    } catch (error) {
      slots.close(error);
    }
  }

  /** So that operators see this process, even while it is idle. */
  async #sayHello({ count }: Slots): Promise<void> {
    const { caller } = this.#client;
    const who = { worker: this.#kind, process: `${hostname()}:${process.pid}` };
    try {
      const hello = encode({ op: "hello", ...who, concurrency: count });
      await caller.send(hello, { timeout: HELLO_MS / 1000 }).answer;
    } catch {
      // The next one may get through, and the worker needs none of them.
    }
  }

  /** Takes no more jobs. `run` ends once the running ones have finished. */
  close(): void {
    this.#isClosed = true;
    this.#slots?.close();
  }

  /** Aborts the running jobs' signals, and gives the jobs back with no attempt spent. */
  halt(): void {
    this.#isHalted = true;
    this.close();
  }
}
