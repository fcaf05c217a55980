import { Client, Worker } from "warrener";

Client.connect().then(async (client) => {
  const job = { url: process.argv[2], worker: process.argv[2] };
  await client.submit(job);
  const worker = new Worker(client, job.worker);
  const running = worker.run((run) => `ran ${run.url}`);
  console.log((await client.result(job)).result);
  worker.close();
  await running;
  await client.close();
});
