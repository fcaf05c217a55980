// Submits the URLs on its command line, with amqplib alone.
import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import amqp from "amqplib";

const { WARRENER_AMQP_URL = "amqp://localhost", WARRENER_NAMESPACE: ns = "warrener" } = process.env;
const connection = await amqp.connect(WARRENER_AMQP_URL);
const channel = await connection.createChannel();
const { queue: replyTo } = await channel.assertQueue(`${ns}.reply.${randomUUID()}`, { exclusive: true });
const answers = new EventEmitter();
await channel.consume(replyTo, (got) => answers.emit(got.properties.correlationId, got.content), { noAck: true });

async function call(fields) {
  const correlationId = randomUUID();
  const send = () => channel.publish(ns, "rpc", Buffer.from(JSON.stringify(fields)), { replyTo, correlationId });
  const timer = setInterval(send, 5000); // Sending the same call again is safe, and outlasts an election.
  send();
  const [answer] = await once(answers, correlationId, { signal: AbortSignal.timeout(100_000) });
  clearInterval(timer);
  return JSON.parse(answer);
}

for (const url of process.argv.slice(2)) {
  const answer = await call({ op: "submit", job: { worker: "example", url } });
  console.log(answer.status, answer.message ?? url);
}
await connection.close();
