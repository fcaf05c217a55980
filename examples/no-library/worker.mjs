// Runs eight jobs at a time, with amqplib alone. If its connection ends, it exits: restart it.
import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import amqp from "amqplib";

const { WARRENER_AMQP_URL = "amqp://localhost", WARRENER_NAMESPACE: ns = "warrener" } = process.env;
const broker = new URL(WARRENER_AMQP_URL);
broker.searchParams.set("heartbeat", "5"); // If this process freezes, its jobs soon pass to another.
const connection = (await amqp.connect(broker.href)).on("close", () => process.exit(1));
const channel = await connection.createChannel();
const { queue: replyTo } = await channel.assertQueue(`${ns}.reply.${randomUUID()}`, { exclusive: true });
const answers = new EventEmitter();
await channel.consume(replyTo, (got) => answers.emit(got.properties.correlationId, got.content), { noAck: true });

async function call(fields) {
  const correlationId = randomUUID();
  const send = () => channel.publish(ns, "rpc", Buffer.from(JSON.stringify(fields)), { replyTo, correlationId });
  const timer = setInterval(send, 5000); // Sending the same call again is safe, and outlasts an election.
  send();
  const [body] = await once(answers, correlationId);
  clearInterval(timer);
  const answer = JSON.parse(body);
  if (answer.status === "error") throw new Error(answer.message);
  return answer;
}

async function work() {
  for (;;) {
    const { runs = [] } = await call({ op: "take", worker: "example" });
    for (const { key, token, job } of runs) {
      console.log("working on", job.url);
      await call({ op: "done", key, token, result: job.url.length });
    }
  }
}

// Jobs arrive through an exchange that has the name of their kind's queue.
const { queue: exchange } = await call({ op: "declare", worker: "example" });
await channel.bindQueue(replyTo, exchange, replyTo);
await Promise.all(Array.from({ length: 8 }, work));
