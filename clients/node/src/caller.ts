// A client's end of its connection's thread: calls go out, and answers and deliveries come in.

import { Worker as Thread } from "node:worker_threads";
import { type Call, type CallOptions, Calls, RESEND_SECONDS } from "./calls.js";
import { WarrenerError } from "./errors.js";
import { Inbox } from "./inbox.js";
import { decode } from "./json.js";
import type { Log } from "./log.js";
import {
  type Command,
  DURABLE_INBOX,
  type Event,
  type Fault,
  noCoordinator,
  type Verdict,
} from "./messages.js";
import type { Settings } from "./settings.js";
import { THREAD_CODE } from "./thread-code.js";
import { Condition } from "./timing.js";

const TICK_SECONDS = 0.125;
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
  /** What takes the end of each `bind` that is under way. */
  readonly #bindings = new Map<number, (fault?: Fault) => void>();
  readonly #inbox = new Inbox();
  readonly #ticker = setInterval(() => this.#tick(), TICK_SECONDS * 1000).unref();
  #lastId = 0;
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

  /** Binds the reply queue to a kind's exchange, until the connection ends. */
  async bind(exchange: string): Promise<void> {
    if (this.#closed) throw errorOf(this.#closed);
    const binding = ++this.#lastId;
    this.#post({ type: "bind", binding, exchange });
    const fault = await new Promise<Fault | undefined>((end) => this.#bindings.set(binding, end));
    this.#bindings.delete(binding);
    if (fault) throw errorOf(fault);
  }

  /** Gives a function that cancels the subscription. Its deliveries can still be settled. */
  consume(queue: string, prefetch: number, subscriber: Subscriber): () => void {
    if (this.#closed) throw errorOf(this.#closed);
    const consumer = ++this.#lastId;
    this.#subscribers.set(consumer, subscriber);
    this.#post({ type: "consume", consumer, queue, prefetch });
    return () => this.#subscribers.delete(consumer) && this.#post({ type: "cancel", consumer });
  }

  async close(): Promise<void> {
    if (!this.#closed) {
      this.#closed = CLOSED;
      // Releases and reports that are on their way get a moment to arrive.
      await this.#changes.until(
        () => !this.#isReady || this.calls.secondsOfSilence === undefined,
        1,
      );
      this.#post({ type: "close" });
    }
    await this.#changes.until(() => this.#hasExited);
  }

  #post(command: Command): void {
    this.#thread.postMessage(command);
  }

  /** The calls of two turns of the event loop share a message: a `take` comes a turn after reports. */
  #flushSoon(): void {
    if (this.#isFlushDue || !this.#isReady || !this.calls.isAnyDue) return;
    this.#isFlushDue = true;
    setImmediate(() => setImmediate(() => this.#flush()));
  }

  #flush(): void {
    this.#isFlushDue = false;
    const ping = this.#inbox.ask();
    if (ping) this.#post({ type: "publish", inbox: DURABLE_INBOX, ...ping });
    if (this.#inbox.holdsCalls) return;
    for (let next = this.calls.nextMessage(); next; next = this.calls.nextMessage()) {
      this.#post({ type: "publish", inbox: this.#inbox.key, ...next });
    }
  }

  #resendToDurableInbox(): void {
    this.#inbox.reset();
    this.calls.resendAll();
  }

  #receive(event: Event): void {
    if (event.type === "reply") {
      this.#readReply(event.id, event.text);
    } else if (event.type === "returned") {
      if (event.inbox === this.#inbox.key) this.#resendToDurableInbox();
    } else if (event.type === "bound") {
      this.#bindings.get(event.binding)?.(event.fault);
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
      this.#resendToDurableInbox();
    } else if (event.type === "stalled") {
      [this.#isReady, this.#outage] = [false, event.fault];
      if (event.fault.code === "denied") {
        // A worker's calls have no timeout, and outlast a broker that is being set up again.
        this.calls.fail(errorOf(event.fault), (call) => call.timeout < Infinity);
      }
    } else if (!this.#closed) {
      this.log(`${event.fault.message}; reconnecting as a new caller`);
      this.calls.fail(errorOf(event.fault), (call) => call.options.endsWithCaller);
      this.#endCaller(event.fault, "disconnected");
    }
    this.#changes.notify();
  }

  #readReply(id: string | undefined, text: string): void {
    let body: { event?: string; token: number; reason: string } | null;
    try {
      body = decode(text) as typeof body;
    } catch {
      return; // The coordinator's probes are empty.
    }
    if (id) {
      [this.#hasHadAnswer, this.#secondsUnanswered] = [true, 0];
      this.calls.receive(id, body);
      if (this.#inbox.receive(id, body)) this.#resendToDurableInbox();
      this.#flushSoon();
    } else if (body?.event === "recalled") {
      this.calls.claims.recall(body.token);
    } else if (body?.event === "revoked") {
      this.calls.claims.revoke(body.token, body.reason);
    }
  }

  #tick(): void {
    const cause = () => errorOf(this.#outage ?? noCoordinator(this.#namespace));
    this.calls.advance(TICK_SECONDS, cause);
    const silence = this.calls.secondsOfSilence;
    const ping = this.#inbox.advance(TICK_SECONDS, silence ?? 0);
    if (ping && this.#isReady) this.#post({ type: "publish", inbox: DURABLE_INBOX, ...ping });
    this.#flushSoon();
    if (silence === undefined) return;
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
    for (const end of this.#bindings.values()) end(fault);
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
