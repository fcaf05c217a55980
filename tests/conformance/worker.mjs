// The Node worker of the conformance suite. The README beside it says what it must do.

import { existsSync, writeSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Outcome, Worker } from "../../clients/node/dist/index.js";

const say = (...words) => writeSync(1, `${words.join(" ")}\n`);

const handlers = {
  echo: (run) => run.payload,
  flaky(run) {
    if (run.attempt === 1) throw new Error("not yet");
  },
  doomed: () => Outcome.fail("never", { permanent: true }),
  throttled: () => Outcome.throttled("3600"),
  large: () => "x".repeat(100_000),
  unencodable: () => Number.NaN,
  async wait(run) {
    while (!existsSync(run.payload)) {
      await sleep(20);
      if (run.signal.aborted) {
        say("revoked", run.url);
        return Outcome.released();
      }
    }
  },
  busy: () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10_000),
  // A second death counts only once a probe has found the worker alive.
  exit: () => sleep(300).then(() => process.exit(1)),
};

const client = await Client.connect();
const options = { concurrency: Number(process.argv[2]), close_for: "1h" };
await new Worker(client, "default", options).run((run) => {
  say("began", run.url, run.attempt, run.crashes);
  return handlers[run.processor]?.(run);
});
await client.close();
