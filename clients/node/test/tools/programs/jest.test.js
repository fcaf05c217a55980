const { Client, Outcome, runHandler } = require("warrener");

test("a handler runs, and a client connects", async () => {
  expect(await runHandler((run) => run.url.length, { url: "world" })).toEqual(Outcome.done(5));
  const client = await Client.connect();
  expect((await client.ping()).status).toBe("ok");
  await client.close();
}, 120_000);
