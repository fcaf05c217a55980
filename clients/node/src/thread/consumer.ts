// A consumer of a work queue, on a channel of its own, so that no tag is used on another channel.

import type { Channel, ChannelModel, Message } from "amqplib";
import type { Emit, Fault, Verdict } from "../messages.js";
import { explain, ifOpen, openChannel, textOf } from "./amqp.js";

export class Consumer {
  readonly #id: number;
  readonly #emit: Emit;
  readonly #unsettled = new Map<number, Message>();
  #channel: Channel | undefined;
  #tag: string | undefined;
  #isCancelled = false;
  #closing: Promise<void> | undefined;

  constructor(id: number, emit: Emit) {
    this.#id = id;
    this.#emit = emit;
  }

  /** Ends when the channel has closed. */
  async run(connection: ChannelModel, queue: string, prefetch: number): Promise<Fault> {
    try {
      const { channel, closed } = await openChannel(connection);
      this.#channel = channel;
      await channel.prefetch(prefetch);
      this.#tag = (await channel.consume(queue, (message) => this.#receive(message))).consumerTag;
      if (this.#isCancelled) this.cancel();
      return await closed;
    } catch (error) {
      return explain(error);
    }
  }

  /** Takes no more deliveries. The channel closes once those that it has are settled. */
  cancel(): void {
    this.#isCancelled = true;
    const tag = this.#tag;
    if (tag === undefined) return;
    ifOpen(() => this.#channel?.cancel(tag)).then(() => {
      this.#tag = undefined;
      this.#closeIfDone();
    });
  }

  /** A second verdict on a delivery does nothing. */
  settle(tag: number, verdict: Verdict): void {
    const message = this.#unsettled.get(tag);
    if (!message) return;
    this.#unsettled.delete(tag);
    if (verdict === "ack") ifOpen(() => this.#channel?.ack(message));
    else ifOpen(() => this.#channel?.reject(message, verdict === "requeue"));
    this.#closeIfDone();
  }

  close(): Promise<void> {
    this.#closing ??= ifOpen(() => this.#channel?.close());
    return this.#closing;
  }

  #receive(message: Message | null): void {
    // The broker has cancelled the consumer, as it does when the queue is deleted.
    if (!message) return void this.close();
    const tag = message.fields.deliveryTag;
    this.#unsettled.set(tag, message);
    this.#emit({ type: "delivery", consumer: this.#id, tag, text: textOf(message) });
  }

  #closeIfDone(): void {
    if (this.#isCancelled && this.#tag === undefined && this.#unsettled.size === 0) this.close();
  }
}
