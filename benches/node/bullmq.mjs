// One of `warrener bench`'s scenarios on BullMQ, with deduplication on. It prints works a second.
// node bullmq.mjs COUNT PORT SCENARIO
import { Queue, Worker } from "bullmq";

const [count, port, scenario] = [Number(process.argv[2]), Number(process.argv[3]), process.argv[4]];
const connection = { host: "127.0.0.1", port };
const queue = new Queue("bench", { connection });

function job(number) {
  const url = `https://example.org/page/${number}`;
  // With a ttl, a finished job is still refused, as in Warrener.
  const opts = { deduplication: { id: url, ttl: 86_400_000 }, removeOnComplete: true };
  return { name: "bench", data: { url }, opts };
}

async function drive(batch, atOnce, call) {
  let next = 0;
  const task = async () => {
    while (next < count) {
      const first = next;
      next += batch;
      await call(Array.from({ length: Math.min(batch, count - first) }, (_, at) => job(first + at)));
    }
  };
  await Promise.all(Array.from({ length: atOnce }, task));
}

const addBulk = () => drive(1000, 3, (jobs) => queue.addBulk(jobs));
const scenarios = {
  submit: addBulk,
  calls: () => drive(1, 64, ([{ name, data, opts }]) => queue.add(name, data, opts)),
  jobs: () => {
    const worker = new Worker("bench", async () => {}, { connection, concurrency: 100 });
    let left = count;
    const done = new Promise((resolve) => worker.on("completed", () => --left === 0 && resolve()));
    return Promise.all([addBulk(), done]);
  },
};

await queue.waitUntilReady();
const began = performance.now();
await scenarios[scenario]();
console.log(Math.round((count * 1000) / (performance.now() - began)));
process.exit(0);
