// A private broker for all tests, and a namespace with a coordinator for each.

import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import amqp from "amqplib";
import { Client, Worker } from "../dist/index.js";

const program = process.env.WARRENER_BIN;

/** It stops when this process ends. */
async function startBroker() {
  const stdio = ["pipe", "pipe", "inherit"];
  const launcher = spawn(join(dirname(program), "examples/launcher"), { stdio });
  launcher.stdin.write('{"add":{"config":"","erlang_flags":"+S 1","clustered":false}}\n');
  const [line] = await once(createInterface(launcher.stdout), "line");
  const { ok, error } = JSON.parse(line);
  if (error) throw new Error(error);
  for (const handle of [launcher, launcher.stdin, launcher.stdout]) handle.unref();
  return ok;
}

export const broker = await startBroker();

export async function eventually(check) {
  const deadline = Date.now() + 60_000;
  while (!(await check())) {
    if (Date.now() > deadline) throw new Error(`never true: ${check}`);
    await sleep(20);
  }
}

/** Whatever it starts is ended with the test `t`. */
export function namespace(t) {
  const name = `test-${randomUUID()}`;
  return {
    name,
    serve(...more) {
      const flags = ["serve", "--amqp-url", broker.url, "--namespace", name, ...more];
      const coordinator = spawn(program, flags, { stdio: "ignore" });
      t.after(() => coordinator.kill("SIGKILL"));
      return coordinator;
    },
    async connect(url = broker.url, options = {}) {
      const client = await Client.connect(url, { namespace: name, log: () => {}, ...options });
      t.after(() => client.close());
      return client;
    },
    work(client, handler, options = {}) {
      const worker = new Worker(client, "default", { signals: false, ...options });
      t.after(() => worker.halt());
      const ended = worker.run(handler);
      ended.catch(() => {});
      return { worker, ended };
    },
  };
}

export async function serving(t, ...flags) {
  const warren = namespace(t);
  return { ...warren, coordinator: warren.serve(...flags), client: await warren.connect() };
}

export const numbered = (count) => Array.from({ length: count }, (_, at) => ({ url: `job:${at}` }));

/** Gives a channel of a connection that is closed with the test `t`. */
export async function openChannel(t) {
  const connection = await amqp.connect(broker.url);
  t.after(() => connection.close());
  return connection.createConfirmChannel();
}

/** A way to the broker whose connections can be cut. */
export async function relay(t) {
  const [sockets, fars] = [new Set(), new Set()];
  const server = createServer((near) => {
    const far = connect(broker.port, "127.0.0.1");
    fars.add(far);
    for (const socket of [near, far]) sockets.add(socket.on("error", () => {}));
    near.pipe(far).pipe(near);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  const cut = () => {
    for (const socket of sockets) socket.destroy();
  };
  /** The broker's side of each open connection is no longer passed on. */
  const mute = () => {
    for (const far of fars) far.unpipe();
  };
  const shut = () => {
    server.close().unref();
    cut();
  };
  t.after(() => server.close().unref());
  return { url: `amqp://127.0.0.1:${server.address().port}`, cut, mute, shut };
}
