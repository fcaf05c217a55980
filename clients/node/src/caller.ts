// A client's end of its connection's thread: calls go out, and answers and deliveries come in.

import { Worker as Thread } from "node:worker_threads";
import { type Call, type CallOptions, Calls, RESEND_SECONDS } from "./calls.js";
import { WarrenerError } from "./errors.js";
import { decode } from "./json.js";
import type { Log } from "./log.js";
import { type Command, type Event, type Fault, noCoordinator, type Verdict } from "./messages.js";
import type { Settings } from "./settings.js";
import { THREAD_CODE } from "./thread-code.js";
import { Condition } from "./timing.js";

const TICK_SECONDS = 0.25;
const FIRST_ANSWER_SECONDS = 3;
const CLOSED: Fault = { code: "closed", message: "the client is closed; connect a new one" };

export interface Delivery {
  text: string;
  /** Only the first verdict counts, and none once the delivery's channel has closed. */
  settle(verdict: Verdict): void;
}

export interface Subscriber {
  deliver(delivery: Delivery): void;
  end(cause: WarrenerError): void;
}

export class Caller {
  readonly calls = new Calls(() => this.#flushSoon());
  readonly timeout: number;
  readonly log: Log;
  readonly #namespace: string;
  readonly #thread: Thread;
  readonly #changes = new Condition();
  readonly #subscribers = new Map<number, Subscriber>();
  readonly #ticker = setInterval(() => this.#tick(), TICK_SECONDS * 1000).unref();
  #lastConsumer = 0;
  #isReady = false;
  /** Why calls cannot be published. */
  #outage: Fault | undefined;
  #closed: Fault | undefined;
  #hasExited = false;
  #isFlushDue = false;
  #hasHadAnswer = false;
  #secondsUnanswered = 0;

  static async open(settings: Settings): Promise<Caller> {
    const caller = new Caller(settings);
    await caller.#changes.until(() => caller.#isReady || caller.#outage);
    const outage = caller.#outage;
    if (!outage) return caller;
    await caller.close();
    throw errorOf(outage);
  }

  private constructor({ thread, timeout, log }: Settings) {
    this.timeout = timeout;
    this.log = log;
    this.#namespace = thread.namespace;
    // The program's own flags are not passed on: `--input-type` would change how the code is read.
    this.#thread = new Thread(THREAD_CODE, { eval: true, workerData: thread, execArgv: [] })
      .on("message", (event: Event) => this.#receive(event))
      .on("error", (error) => {
        this.#closed = { code: "closed", message: `the connection's thread failed: ${error}` };
      })
      .on("exit", () => this.#finish());
  }

  send(json: string, options?: CallOptions): Call {
    if (this.#closed) throw errorOf(this.#closed);
    return this.calls.add(json, options);
  }

  /** Gives a function that cancels the subscription. Its deliveries can still be settled. */
  consume(queue: string, prefetch: number, subscriber: Subscriber): () => void {
    if (this.#closed) throw errorOf(this.#closed);
    const consumer = ++this.#lastConsumer;
    this.#subscribers.set(consumer, subscriber);
    this.#post({ type: "consume", consumer, queue, prefetch });
    return () => this.#subscribers.delete(consumer) && this.#post({ type: "cancel", consumer });
  }

  async close(): Promise<void> {
    if (!this.#closed) {
      this.#closed = CLOSED;
      // Releases and reports that are on their way get a moment to arrive.
      await this.#changes.until(() => !this.#isReady || this.calls.size === 0, 1);
      this.#post({ type: "close" });
    }
    await this.#changes.until(() => this.#hasExited);
  }

  #post(command: Command): void {
    this.#thread.postMessage(command);
  }

  /** The calls that are made in one turn of the event loop share a message. */
  #flushSoon(): void {
    if (this.#isFlushDue || !this.#isReady) return;
    this.#isFlushDue = true;
    setImmediate(() => {
      this.#isFlushDue = false;
      for (let next = this.calls.nextBatch(); next; next = this.calls.nextBatch()) {
        this.#post({ type: "publish", ...next });
      }
    });
  }

  #receive(event: Event): void {
    if (event.type === "reply") {
      this.#readReply(event.batch, event.text);
    } else if (event.type === "delivery") {
      const { consumer, tag, text } = event;
      const settle = (verdict: Verdict) => this.#post({ type: "settle", consumer, tag, verdict });
      const subscriber = this.#subscribers.get(consumer);
      if (subscriber) subscriber.deliver({ text, settle });
      else settle("requeue");
    } else if (event.type === "consumer_ended") {
      this.#endSubscription(event.consumer, event.fault);
    } else if (event.type === "ready") {
      [this.#isReady, this.#outage] = [true, undefined];
      this.calls.resendAll();
    } else if (event.type === "stalled") {
      [this.#isReady, this.#outage] = [false, event.fault];
      if (event.fault.code === "denied") {
        // A worker's calls have no timeout, and outlast a broker that is being set up again.
        this.calls.fail(errorOf(event.fault), (call) => call.timeout < Infinity);
      }
    } else if (!this.#closed) {
      this.log(`${event.fault.message}; reconnecting as a new caller`);
      this.calls.fail(errorOf(event.fault), (call) => call.endsWithCaller);
      this.#endCaller(event.fault, "disconnected");
    }
    this.#changes.notify();
  }

  #readReply(batch: string | undefined, text: string): void {
    let body: { event?: string; token: number; reason: string } | null;
    try {
      body = decode(text) as typeof body;
    } catch {
      return; // The coordinator's probes are empty.
    }
    if (batch) {
      [this.#hasHadAnswer, this.#secondsUnanswered] = [true, 0];
      this.calls.receive(batch, body);
    } else if (body?.event === "revoked") {
      this.calls.claims.revoke(body.token, body.reason);
    }
  }

  #tick(): void {
    const cause = () => errorOf(this.#outage ?? noCoordinator(this.#namespace));
    this.calls.advance(TICK_SECONDS, cause);
    if (this.calls.size === 0) return;
    this.#secondsUnanswered += TICK_SECONDS;
    if (this.#isReady && this.#secondsUnanswered % RESEND_SECONDS === 0) {
      this.#post({ type: "check_reply_queue" });
    }
    // Tells someone who forgot to start a coordinator, long before the timeout does.
    if (!this.#hasHadAnswer && this.#secondsUnanswered === FIRST_ANSWER_SECONDS) {
      this.log(`still waiting: ${cause().message}`);
    }
  }

  #endSubscription(consumer: number, fault: Fault): void {
    this.#subscribers.get(consumer)?.end(errorOf(fault));
    this.#subscribers.delete(consumer);
  }

  #endCaller(fault: Fault, reason: string): void {
    [this.#isReady, this.#outage] = [false, fault];
    for (const consumer of this.#subscribers.keys()) this.#endSubscription(consumer, fault);
    this.calls.claims.revokeAll(reason);
  }

  #finish(): void {
    clearInterval(this.#ticker);
    this.#closed ??= CLOSED;
    this.calls.fail(errorOf(this.#closed));
    this.#endCaller(this.#closed, "closed");
    this.#hasExited = true;
    this.#changes.notify();
  }
}

function errorOf({ code, message }: Fault): WarrenerError {
  return new WarrenerError(code, message);
}
