// Works the kind `node`, and submits as many jobs as it is told to, of every kind.

import { setTimeout } from "node:timers/promises";

const [folder, count, ...kinds] = process.argv.slice(2);
const { Client, Worker } = await import(`${folder}/dist/index.js`);

const client = await Client.connect();
const working = new Worker(client, "node", { concurrency: 4 }).run((run) => console.log(run.url));
for (let number = 0; number < Number(count); number++) {
  const url = `https://${number % 5}.example/node/${number}`;
  await client.submit({ url, worker: kinds[number % kinds.length] });
  await setTimeout(20);
}
await working;
await client.close();
