// One connection and its reply queue. To the coordinator, each is a new caller.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { type Channel, type ChannelModel, connect } from "amqplib";
import {
  type BrokerNode,
  type Command,
  DURABLE_INBOX,
  type Emit,
  type Fault,
  noCoordinator,
  type ThreadSettings,
} from "../messages.js";
import { explain, ifOpen, openChannel, textOf } from "./amqp.js";
import { Consumer } from "./consumer.js";

const OPEN_MS = 15_000;
const CLOSE_MS = 1_000;
const REOPEN_MS = 500;
const REPLY_QUEUE = {
  exclusive: true,
  durable: false,
  arguments: { "x-queue-type": "classic", "x-max-length-bytes": 256 << 20 },
};
const BLOCKED: Fault = {
  code: "unreachable",
  message: "RabbitMQ blocks publishers; clear its memory or disk alarm",
};

export class Session {
  readonly #connection: ChannelModel;
  readonly #socket: AbortController;
  readonly #namespace: string;
  readonly #emit: Emit;
  readonly #replyQueue: string;
  readonly #consumers = new Map<number, Consumer>();
  readonly #ended: Promise<string>;
  #end: (cause: string) => void = () => {};
  #publisher: Channel | undefined;
  #isOver = false;
  #isBlocked = false;
  #isChecking = false;

  static async open(node: BrokerNode, settings: ThreadSettings, emit: Emit): Promise<Session> {
    const socket = new AbortController();
    const timer = setTimeout(() => socket.abort(), OPEN_MS);
    const clientProperties = { connection_name: settings.name, product: "warrener" };
    const options = { ...settings.tls, noDelay: true, signal: socket.signal, clientProperties };
    try {
      const session = new Session(await connect(node, options), socket, settings.namespace, emit);
      await session.#consumeReplies();
      return session;
    } catch (error) {
      socket.abort();
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  private constructor(connection: ChannelModel, socket: AbortController, ns: string, emit: Emit) {
    this.#connection = connection;
    this.#socket = socket;
    this.#namespace = ns;
    this.#replyQueue = `${ns}.reply.${randomUUID()}`;
    this.#emit = (event) => this.#isOver || emit(event);
    this.#ended = new Promise((resolve) => {
      this.#end = (cause) => {
        this.#isOver = true;
        resolve(cause);
      };
    });
    connection.on("error", (error) => this.#end(error.message));
    connection.on("close", (error) => this.#end(error?.message ?? "it has closed"));
    connection.on("blocked", () => this.#setBlocked(true));
    connection.on("unblocked", () => this.#setBlocked(false));
  }

  /** Takes calls until the connection ends, and says why it did. */
  async run(): Promise<Fault> {
    this.#keepPublisherOpen().catch((error) => this.#end(explain(error).message));
    return { code: "unreachable", message: `lost RabbitMQ (${await this.#ended})` };
  }

  obey(command: Command): void {
    if (command.type === "publish") {
      const { inbox, id, sequence, text } = command;
      const properties = {
        contentType: "application/json",
        replyTo: this.#replyQueue,
        correlationId: id,
        headers: sequence && { "warrener-sequence": sequence },
        mandatory: inbox !== DURABLE_INBOX,
      };
      ifOpen(() => this.#publisher?.publish(this.#namespace, inbox, Buffer.from(text), properties));
    } else if (command.type === "bind") {
      const { binding, exchange } = command;
      const bind = (channel: Channel) =>
        channel.bindQueue(this.#replyQueue, exchange, this.#replyQueue);
      this.#attempt(bind).then((fault) => this.#emit({ type: "bound", binding, fault }));
    } else if (command.type === "consume") {
      const consumer = new Consumer(command.consumer, this.#emit);
      this.#consumers.set(command.consumer, consumer);
      consumer.run(this.#connection, command.queue, command.prefetch).then((fault) => {
        this.#consumers.delete(command.consumer);
        this.#emit({ type: "consumer_ended", consumer: command.consumer, fault });
      });
    } else if (command.type === "cancel") {
      this.#consumers.get(command.consumer)?.cancel();
    } else if (command.type === "settle") {
      this.#consumers.get(command.consumer)?.settle(command.tag, command.verdict);
    } else if (command.type === "check_reply_queue") {
      this.#checkReplyQueue();
    }
  }

  /** Closes the socket even if the broker is blocked or frozen, and so never answers. */
  async close(): Promise<void> {
    this.#end("it was closed");
    const closing = async () => {
      // Closing the connection first could overtake the acks that its channels have buffered.
      await Promise.all([...this.#consumers.values()].map((consumer) => consumer.close()));
      await this.#connection.close();
    };
    await Promise.race([ifOpen(closing), sleep(CLOSE_MS)]);
    this.#socket.abort();
  }

  async #consumeReplies(): Promise<void> {
    const { channel, closed } = await openChannel(this.#connection);
    await channel.assertQueue(this.#replyQueue, REPLY_QUEUE);
    await channel.consume(
      this.#replyQueue,
      (reply) => {
        if (!reply) return this.#end("the reply queue is gone");
        this.#emit({ type: "reply", id: reply.properties.correlationId, text: textOf(reply) });
      },
      { noAck: true },
    );
    closed.then((fault) => this.#end(fault.message));
  }

  /** Calls have their own channel, because the broker closes it if the exchange is missing. */
  async #keepPublisherOpen(): Promise<void> {
    while (!this.#isOver) {
      const { channel, closed } = await openChannel(this.#connection);
      this.#publisher = channel;
      channel.on("return", ({ fields }) =>
        this.#emit({ type: "returned", inbox: fields.routingKey }),
      );
      this.#setBlocked(this.#isBlocked);
      const fault = await closed;
      this.#publisher = undefined;
      const isMissing = fault.code === "not_found";
      this.#emit({ type: "stalled", fault: isMissing ? noCoordinator(this.#namespace) : fault });
      await sleep(REOPEN_MS);
    }
  }

  #setBlocked(isBlocked: boolean): void {
    this.#isBlocked = isBlocked;
    if (isBlocked) this.#emit({ type: "stalled", fault: BLOCKED });
    else if (this.#publisher) this.#emit({ type: "ready" });
  }

  /** After a cluster restarts, RabbitMQ 4 can delete the queue without telling its consumer. */
  async #checkReplyQueue(): Promise<void> {
    if (this.#isChecking) return;
    this.#isChecking = true;
    const fault = await this.#attempt((channel) => channel.checkQueue(this.#replyQueue));
    if (fault?.code === "not_found") this.#end("the reply queue is gone");
    this.#isChecking = false;
  }

  /** On a channel of its own, since the broker refuses a request by closing its channel. */
  async #attempt(request: (channel: Channel) => Promise<unknown>): Promise<Fault | undefined> {
    try {
      const { channel } = await openChannel(this.#connection);
      await request(channel);
      await channel.close();
      return undefined;
    } catch (error) {
      return explain(error);
    }
  }
}
