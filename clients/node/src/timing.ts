// Timers in seconds, and waiting for a condition.

const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Never fires for NaN, or past 24 days, where `setTimeout` would fire at once. */
export function after(seconds: number, action: () => void): NodeJS.Timeout | undefined {
  return seconds * 1000 <= LONGEST_TIMER_MS ? setTimeout(action, seconds * 1000) : undefined;
}

export class Condition {
  readonly #checks = new Set<() => void>();

  /** Call this after each change that `until` may be waiting for. */
  notify(): void {
    for (const check of this.#checks) check();
  }

  /** Gives whether the test held before the time was up. */
  until(test: () => unknown, seconds = Infinity): Promise<boolean> {
    return new Promise((resolve) => {
      const end = (holds: boolean) => {
        clearTimeout(timer);
        this.#checks.delete(check);
        resolve(holds);
      };
      const check = () => test() && end(true);
      const timer = after(seconds, () => end(false));
      this.#checks.add(check);
      check();
    });
  }
}
