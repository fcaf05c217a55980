// The claims that this caller holds, and who is told when one is revoked.

const MOST_UNWATCHED = 1_000;

type Watcher = (reason: string) => void;

export class Claims {
  readonly #held = new Map<number, Watcher | undefined>();
  /** Revocations that came before their run began to watch for them. */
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
    if (reason) watcher(reason);
  }

  revoke(token: number, reason: string): void {
    const watcher = this.#held.get(token);
    if (watcher) {
      watcher(reason);
      return;
    }
    this.end(token);
    this.#unwatched.set(token, reason);
    const [oldest = token] = this.#unwatched.keys();
    if (this.#unwatched.size > MOST_UNWATCHED) this.#unwatched.delete(oldest);
  }

  revokeAll(reason: string): void {
    for (const token of this.#held.keys()) this.revoke(token, reason);
  }
}
