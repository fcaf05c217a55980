export { Client } from "./client.js";
export { WarrenerError } from "./errors.js";
export { Outcome } from "./outcome.js";
export type { Answer, Duration, Job } from "./protocol.js";
export type { Handler, Run } from "./run.js";
export type { ConnectOptions } from "./settings.js";
export { runHandler } from "./testing.js";
export { Worker, type WorkerOptions } from "./worker.js";
