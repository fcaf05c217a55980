// The thread that keeps a client connected, so that no handler can stop its heartbeats.

import { setTimeout as sleep } from "node:timers/promises";
import { type MessagePort, parentPort, workerData } from "node:worker_threads";
import type { Command, Emit, Fault, ThreadSettings } from "../messages.js";
import { explain } from "./amqp.js";
import { Session } from "./session.js";

const LONGEST_PAUSE_MS = 2_000;
const NO_CONNECTION: Fault = { code: "unreachable", message: "there is no connection" };

const port = parentPort as MessagePort;
const settings: ThreadSettings = workerData;
const emit: Emit = (event) => port.postMessage(event);
let session: Session | undefined;

port.on("message", async (command: Command) => {
  if (command.type === "close") {
    await session?.close();
    process.exit(); // Ends only this thread.
  } else if (session) {
    session.obey(command);
  } else if (command.type === "consume") {
    emit({ type: "consumer_ended", consumer: command.consumer, fault: NO_CONNECTION });
  } else if (command.type === "bind") {
    emit({ type: "bound", binding: command.binding, fault: NO_CONNECTION });
  }
});

/** Tries each node once. The one that was tried last goes to the end of the list. */
async function connect(): Promise<Session | Fault> {
  const faults: Fault[] = [];
  for (const node of [...settings.nodes]) {
    settings.nodes.push(...settings.nodes.splice(0, 1));
    try {
      return await Session.open(node, settings, emit);
    } catch (error) {
      const { code, message } = explain(error);
      faults.push({ code, message: `${node.hostname}:${node.port} (${message})` });
    }
  }
  const where = faults.map((fault) => fault.message).join(", ");
  return faults.some((fault) => fault.code === "denied")
    ? { code: "denied", message: `cannot log in to RabbitMQ at ${where}` }
    : { code: "unreachable", message: `cannot reach RabbitMQ at ${where}; is it running there?` };
}

async function stayConnected(): Promise<never> {
  for (let pause = 50; ; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
    const opened = await connect();
    if (opened instanceof Session) {
      session = opened;
      const fault = await opened.run();
      session = undefined;
      emit({ type: "lost", fault });
      await opened.close();
      pause = 50;
    } else {
      emit({ type: "stalled", fault: opened });
    }
    await sleep(pause * (0.5 + Math.random() / 2));
  }
}

stayConnected();
