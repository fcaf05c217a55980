// How many jobs a worker claims before it has slots for them, going by how long its jobs take.

const WORK_AHEAD_MS = 20;
const MOST_EARLY = 512;
const REST_MS = 1_000;
const WEIGHT_OF_LATEST = 1 / 16;

export class Pace {
  /** How many runs have ended. */
  runs = 0;
  readonly #slots: number;
  #meanMs = Infinity;
  #restsUntil = 0;

  constructor(slots: number) {
    this.#slots = slots;
  }

  get wantedEarly(): number {
    if (this.#meanMs >= WORK_AHEAD_MS) return 0;
    if (this.#restsUntil && performance.now() < this.#restsUntil) return 0;
    this.#restsUntil = 0;
    return Math.min(MOST_EARLY, Math.floor((this.#slots * WORK_AHEAD_MS) / this.#meanMs));
  }

  noteRun(ms: number): void {
    this.#meanMs = this.runs++ ? this.#meanMs + (ms - this.#meanMs) * WEIGHT_OF_LATEST : ms;
  }

  /** After early claims were given back, since the next would probably be too. */
  rest(): void {
    this.#restsUntil = performance.now() + REST_MS;
  }
}
