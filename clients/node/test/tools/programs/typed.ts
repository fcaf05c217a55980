import { Client, type Counts, type Limits, type Member, WarrenerError, Worker } from "warrener";

export async function use(limits: Limits): Promise<[Counts | undefined, Member[] | undefined]> {
  const client = await Client.connect();
  await client.limit("lane", limits);
  await new Worker(client).run<{ id: number }>((run) => run.payload.id + 1);

  const answer = await client.submit({ url: "a" });
  const error: unknown = await client.ping().catch((error) => error);
  console.log(
    answer.status === "accepted",
    // @ts-expect-error: a misspelt status
    answer.status === "acepted",
    // @ts-expect-error: a status that `submit` never gives
    answer.status === "done",
    // @ts-expect-error: a misspelt state
    answer.state === "qeued",
    // @ts-expect-error: a misspelt field
    answer.fresh_till,
    // @ts-expect-error: a misspelt code
    error instanceof WarrenerError && error.code === "ful",
  );
  return [(await client.flow("id")).counts, (await client.members("id")).items];
}
