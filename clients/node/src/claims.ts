// The claims that this caller holds, and who is told when one is revoked.

const MOST_UNWATCHED = 1_000;
const RECALLED = "recalled";

export interface Watcher {
  revoke(reason: string): void;
  /** The job's lane has been paused or limited since the job was claimed early. */
  recall(): void;
}

export class Claims {
  readonly #held = new Map<number, Watcher | undefined>();
  /** Revocations and recalls that came before their run began to watch for them. */
  readonly #unwatched = new Map<number, string>();

  hold(token: number): void {
    this.#held.set(token, undefined);
  }

  holds(token: number): boolean {
    return this.#held.has(token);
  }

  end(token: number): void {
    this.#held.delete(token);
  }

  watch(token: number, watcher: Watcher): void {
    this.#held.set(token, watcher);
    const reason = this.#unwatched.get(token);
    if (reason === RECALLED) watcher.recall();
    else if (reason) watcher.revoke(reason);
  }

  recall(token: number): void {
    const watcher = this.#held.get(token);
    if (watcher) watcher.recall();
    else if (!this.#unwatched.has(token)) this.#remember(token, RECALLED);
  }

  revoke(token: number, reason: string): void {
    const watcher = this.#held.get(token);
    if (watcher) {
      watcher.revoke(reason);
      return;
    }
    this.end(token);
    this.#remember(token, reason);
  }

  revokeAll(reason: string): void {
    for (const token of this.#held.keys()) this.revoke(token, reason);
  }

  #remember(token: number, reason: string): void {
    this.#unwatched.set(token, reason);
    const [oldest = token] = this.#unwatched.keys();
    if (this.#unwatched.size > MOST_UNWATCHED) this.#unwatched.delete(oldest);
  }
}
