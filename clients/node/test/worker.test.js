// The worker, on a real broker. It is in the conformance suite too.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import { Outcome, Worker } from "../dist/index.js";
import { eventually, numbered, openChannel, relay, serving } from "./support.js";

test("a late done says that its job is sensitive", () => {
  const claim = { job: { url: "a", sensitive: true }, key: "", token: 1 };
  assert.equal(JSON.parse(Outcome.done("token").report(claim, true)).job.sensitive, true);
});

test("a result that is not JSON is dropped with a warning, and its job runs once", async (t) => {
  const circular = {};
  circular.self = circular;
  const dropped = {
    nan: Number.NaN,
    infinite: { ratio: 1 / 0 },
    circular,
    response: new Response("body"),
    map: { seen: new Map([[1, 2]]) },
    function: () => {},
    throwing: { toJSON: () => assert.fail("no") },
    large: "x".repeat(100_000),
    deep: JSON.parse("[".repeat(63) + "]".repeat(63)),
  };
  const kept = { date: new Date(0), bigint: 2n ** 64n, empty: {}, surrogate: "\ud800" };
  const { connect, work } = await serving(t);
  const [warnings, runs] = [[], []];
  const client = await connect(undefined, { log: (warning) => warnings.push(warning) });
  work(client, ({ url, processor }) => {
    runs.push(url);
    const result = dropped[url] ?? kept[url];
    return processor === "outcome" ? Outcome.done(result, { fresh_for: "1h" }) : result;
  });
  const finish = async (job) => {
    await client.submit({ ...job, attempts: 1 });
    return client.result(job);
  };
  for (const processor of ["plain", "outcome"]) {
    for (const url of Object.keys(dropped)) {
      const { status, result_dropped } = await finish({ url, processor });
      assert.deepEqual([url, status, result_dropped], [url, "done", true]);
    }
  }
  for (const [url, result] of Object.entries(dropped)) {
    await client.done({ url, processor: "client" }, { result });
    assert.equal((await client.result({ url, processor: "client" })).result_dropped, true, url);
  }
  assert.deepEqual(runs, [...Object.keys(dropped), ...Object.keys(dropped)]);
  const told = warnings.filter((text) => text.includes("result is dropped"));
  assert.equal(told.length, 3 * Object.keys(dropped).length);
  for (const [url, result] of Object.entries({ ...kept, date: "1970-01-01T00:00:00.000Z" })) {
    assert.deepEqual((await finish({ url })).result, result);
  }
});

test("the warning about a dropped result shows no secret", async (t) => {
  const { connect } = await serving(t);
  const warnings = [];
  const client = await connect(undefined, { log: (warning) => warnings.push(warning) });
  const url = "https://example.org/secret";
  const saying = (text) => ({ toJSON: () => assert.fail(text) });
  await client.done({ url }, { result: saying(url) });
  await client.done({ url: "a", sensitive: true }, { result: saying("secret") });
  await client.submit({ url: "b", sensitive: true });
  const [claim] = await client.take();
  await client.report(claim, Outcome.done(saying("secret")));
  assert.equal(warnings.filter((text) => text.includes("is dropped")).length, 3);
  assert.doesNotMatch(warnings.join(), /secret/);
});

for (const queue of [undefined, "own"]) {
  test(`a published job's null fields are as if left out, in ${queue ?? "its kind's"} queue`, async (t) => {
    const { client, name, work } = await serving(t, "--allow-queue", "own-*");
    const channel = await openChannel(t);
    const own = queue && (await channel.assertQueue(`own-${name}`, { durable: true })).queue;
    const runs = [];
    const handler = ({ url, attempt, processor, payload, flow, traceparent }) => {
      if (url !== "nulls") return;
      runs.push([attempt, processor, payload, flow, traceparent]);
      if (attempt === 1) throw new Error("once more");
      return Outcome.done(1, { fresh_for: "1h" });
    };
    work(client, handler, { queue: own });
    await client.submit({ url: "makes the queue", queue: own });
    await client.result({ url: "makes the queue" });

    const fields =
      `queue worker processor exact payload fresh_for lane delay at attempts max_backoff
      run_for retry_for priority cost replace max_delay run_again traceparent tracestate raw ticket
      previous previous_dropped flow`.split(/\s+/);
    const job = { url: "nulls", backoff: 0, ...Object.fromEntries(fields.map((it) => [it, null])) };
    channel.sendToQueue(own ?? `${name}.work.default`, Buffer.from(JSON.stringify(job)));
    await eventually(async () => (await client.inspect({ url: "nulls" })).state === "done");
    const blank = ["", null, undefined, undefined];
    assert.deepEqual(runs, [
      [1, ...blank],
      [2, ...blank],
    ]);
  });
}

/** A promise, and the function that fulfils it. */
function latch() {
  let open;
  const opened = new Promise((resolve) => {
    open = resolve;
  });
  return { open, opened };
}

const hasState = (client, state, count) => async () =>
  (await client.stats()).states[state] === count;

for (const queue of [undefined, "own"]) {
  test(`a worker fills its slots and no more, from ${queue ?? "the leader"}`, async (t) => {
    const { client, name, work } = await serving(t, "--allow-queue", "own-*");
    const channel = await openChannel(t);
    const own = queue && (await channel.assertQueue(`own-${name}`, { durable: true })).queue;
    const [{ open, opened }, began] = [latch(), []];
    let [running, most] = [0, 0];
    const handler = async (run) => {
      began.push(run.url);
      most = Math.max(most, ++running);
      await opened;
      running--;
    };
    const { worker, ended } = work(client, handler, { queue: own, concurrency: 5 });
    await client.submitAll(numbered(300).map((job) => ({ ...job, queue: own })));
    await eventually(() => began.length === 5);
    assert.ok(await hasState(client, "running", 5)());
    open();
    await eventually(hasState(client, "done", 300));
    assert.deepEqual([most, began.length, new Set(began).size], [5, 300, 300]);
    worker.close();
    await ended;
  });
}

test("more slots than one take can fill are all filled", async (t) => {
  const { client, work } = await serving(t);
  const { open, opened } = latch();
  work(client, () => opened, { concurrency: 2_500 });
  await client.submitAll(numbered(3_000));
  await eventually(hasState(client, "running", 2_500));
  open();
  await eventually(hasState(client, "done", 3_000));
});

test("jobs that were claimed early go back when a long job holds them up", async (t) => {
  const { client, work } = await serving(t);
  await client.submitAll(numbered(3_000));
  const [{ open, opened }, began] = [latch(), []];
  let isHeldUp = false;
  work(client, (run) => {
    began.push([run.url, run.attempt, run.crashes].join());
    // The worker has one slot, so it has claimed the next job early.
    isHeldUp ||= client.caller.calls.claims.holds(run.token + 1);
    return isHeldUp ? opened : undefined;
  });
  await eventually(() => isHeldUp);
  await eventually(hasState(client, "running", 1));
  open();
  await eventually(hasState(client, "done", 3_000));
  assert.deepEqual(
    began.sort(),
    numbered(3_000)
      .map(({ url }) => `${url},1,0`)
      .sort(),
  );
});

test("a closed worker takes no more, and another of its client and kind goes on", async (t) => {
  const { client, work } = await serving(t);
  const closed = work(client, () => "closed");
  await client.submit({ url: "first" });
  await client.result({ url: "first" });
  work(client, () => "open");
  closed.worker.close();
  await closed.ended;
  await client.submit({ url: "second" });
  assert.equal((await client.result({ url: "second" })).result, "open");
});

test("a worker of a kind that cannot exist fails with the reason", async (t) => {
  const { client } = await serving(t);
  const worker = new Worker(client, "no spaces", { signals: false });
  await assert.rejects(
    worker.run(() => {}),
    { code: "bad_request" },
  );
});

const HANDLERS = {
  "ends on its signal": (run) => once(run.signal, "abort"),
  "never ends": () => new Promise(() => {}),
};
for (const [how, handler] of Object.entries(HANDLERS)) {
  test(`with no broker and a handler that ${how}, SIGTERM stops all within 28 s`, async (t) => {
    const { connect, work } = await serving(t);
    const way = await relay(t);
    const client = await connect(way.url);
    let signal;
    const noteSignal = (run) => {
      signal = run.signal;
      return handler(run);
    };
    const { ended } = work(client, noteSignal, { signals: true });
    await client.submit({ url: "a" });
    await eventually(() => signal);
    way.shut();
    await eventually(() => signal.aborted);

    // The seconds are counted on a made-up clock, so the machine's speed does not matter.
    t.mock.timers.enable({ apis: ["setTimeout"] });
    let closing;
    ended.then(() => {
      closing = client.close();
    });
    process.emit("SIGTERM");
    for (let seconds = 0; seconds <= 28; seconds += 0.25) {
      await nextTurn();
      t.mock.timers.tick(250);
    }
    assert.ok(closing, "the worker is still stopping");
    await closing;
  });
}
