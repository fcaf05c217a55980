// No-op jobs through the Node client, from `submit` to `done`. It prints jobs a second.
// node warrener.mjs COUNT
import { setTimeout as sleep } from "node:timers/promises";
import { Client, Worker } from "../../clients/node/dist/index.js";

const count = Number(process.argv[2]);
const client = await Client.connect();
const jobs = Array.from({ length: count }, (_, at) => ({ url: `https://example.org/page/${at}` }));

const began = performance.now();
new Worker(client, "default", { concurrency: 100 }).run(async () => {});
await client.submitAll(jobs);
while ((await client.stats()).states.done < count) await sleep(50);
console.log(Math.round((count * 1000) / (performance.now() - began)));
process.exit(0);
