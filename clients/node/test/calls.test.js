// What is sent, in which message, and to which inbox.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Calls } from "../dist/calls.js";
import { Inbox } from "../dist/inbox.js";
import { encode } from "../dist/json.js";

function next(calls) {
  const { id, sequence, text } = calls.nextMessage();
  const [, number, floor] = sequence.split(" ").map(Number);
  return { id, number, floor, ops: JSON.parse(text).map((call) => call.op) };
}

test("calls share a message, unless one must go alone or the message is full", () => {
  const calls = new Calls(() => {});
  const sizes = () => {
    const message = calls.nextMessage();
    return message ? [JSON.parse(message.text).length ?? "alone", ...sizes()] : [];
  };
  for (let count = 0; count < 1_001; count++) calls.add('{"op":"ping"}');
  calls.add('{"op":"members"}', { alone: true });
  for (let count = 0; count < 5; count++) calls.add(encode({ op: "x".repeat(1_000_000) }));
  assert.deepEqual(sizes(), [1_000, 1, "alone", 4, 1]);
});

test("a resend keeps its number and its calls' positions, and goes ahead of new calls", () => {
  const calls = new Calls(() => {});
  for (const op of ["cancel", "submit", "forget"]) calls.add(encode({ op }));
  const first = next(calls);
  calls.receive(first.id, [{ status: "ok" }, { status: "waiting" }, { status: "ok" }]);
  calls.add('{"op":"stats"}');
  calls.resendAll();
  assert.deepEqual(next(calls), { ...first, ops: ["ping", "submit"] });
  assert.deepEqual(next(calls).ops, ["stats"]);
});

test("the floor is the oldest message with an open call that must not be applied again", () => {
  const calls = new Calls(() => {});
  const send = (op, options) => calls.add(encode({ op }), options) && next(calls);
  const take = send("take", { isRepeatable: true });
  const submit = send("submit");
  assert.deepEqual([take.floor, submit.floor], [take.number, submit.number]);
  assert.equal(send("result", { isRepeatable: true }).floor, submit.number);
  calls.receive(submit.id, { status: "accepted", index: 0 });
  const last = send("submit");
  assert.equal(last.floor, last.number);
  calls.resendAll();
  assert.deepEqual(next(calls), take);
});

test("a claim that no call waits for is released, unless it is held", () => {
  const calls = new Calls(() => {});
  calls.claims.hold(8);
  calls.receive("1", [{ status: "run", key: "k", token: 7 }]);
  calls.receive("2", {
    status: "ok",
    index: 3,
    runs: [8, 9].map((token) => ({ key: "k", token })),
  });
  const releases = [7, 9].map((token) => ({ op: "release", key: "k", token }));
  assert.deepEqual(JSON.parse(calls.nextMessage().text), releases);
});

function asking() {
  const inbox = new Inbox();
  for (;;) {
    const ping = inbox.ask();
    if (ping) return { inbox, ping };
    inbox.receive("1", []);
  }
}

test("calls wait for the ping that names the fast inbox, and leave it if another is named", () => {
  const { inbox, ping } = asking();
  assert.ok(inbox.holdsCalls);
  inbox.receive(ping.id, { fast_inbox: "first" });
  assert.deepEqual([inbox.key, inbox.holdsCalls], ["first", false]);
  assert.equal(inbox.advance(1, 0), undefined);
  assert.equal(inbox.receive(inbox.advance(1, 1).id, { fast_inbox: "first" }), false);
  assert.equal(inbox.receive(inbox.advance(1, 1).id, { fast_inbox: "second" }), true);
});

test("a ping that calls have followed does not change the inbox", () => {
  const { inbox, ping } = asking();
  inbox.advance(1, 1);
  assert.ok(!inbox.holdsCalls);
  inbox.receive(ping.id, { fast_inbox: "late" });
  assert.equal(inbox.key, "rpc");
});
