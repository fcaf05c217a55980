// Which inbox calls go to: the durable one, or the leader's fast one, which goes with that leader.
//
// Calls keep their order, because the inbox changes only when no message can be overtaken.

import { PING } from "./calls.js";
import { DURABLE_INBOX, type Publication } from "./messages.js";

// A program that makes few calls is spared the `ping`.
const ANSWERS_BEFORE_PING = 4;
const HOLD_SECONDS = 0.5;
const SILENCE_SECONDS = 0.2;
const PING_SECONDS = 1;
const LOST_PING_SECONDS = 5;

export class Inbox {
  /** The routing key of calls. */
  key = DURABLE_INBOX;
  #answers = 0;
  #pings = 0;
  /** The correlation id of the `ping` whose answer counts. */
  #ping: string | undefined;
  #sincePing = Infinity;

  /** Whether calls must wait for a `ping` to name the fast inbox. */
  get holdsCalls(): boolean {
    return this.key === DURABLE_INBOX && this.#ping !== undefined;
  }

  /** The `ping` that asks for the fast inbox, if it is time to send that ahead of the next call. */
  ask(): Publication | undefined {
    const isDue = this.key === DURABLE_INBOX && this.#answers >= ANSWERS_BEFORE_PING;
    return isDue && this.#sincePing >= PING_SECONDS ? this.#newPing() : undefined;
  }

  /** Gives a `ping` that checks whether the fast inbox is still the leader's, if one is due. */
  advance(seconds: number, secondsOfSilence: number): Publication | undefined {
    this.#sincePing += seconds;
    if (this.key === DURABLE_INBOX) {
      // The calls that now follow the `ping` could be overtaken, so its answer is of no use.
      if (this.#sincePing >= HOLD_SECONDS) this.#ping = undefined;
      return undefined;
    }
    const isDue = this.#sincePing >= (this.#ping ? LOST_PING_SECONDS : PING_SECONDS);
    return isDue && secondsOfSilence >= SILENCE_SECONDS ? this.#newPing() : undefined;
  }

  /** Takes each answer. Gives whether it shows that the fast inbox is no longer the leader's. */
  receive(id: string, body: unknown): boolean {
    this.#answers++;
    if (id !== this.#ping) return false;
    this.#ping = undefined;
    const named = (body as { fast_inbox?: string } | null)?.fast_inbox ?? DURABLE_INBOX;
    if (this.key !== DURABLE_INBOX) return named !== this.key;
    this.key = named;
    return false;
  }

  /** All open calls must be sent again after this. */
  reset(): void {
    [this.key, this.#answers, this.#ping] = [DURABLE_INBOX, 0, undefined];
  }

  #newPing(): Publication {
    [this.#ping, this.#sincePing, this.#answers] = [`ping-${++this.#pings}`, 0, 0];
    return { id: this.#ping, text: PING };
  }
}
