// amqplib's channels, messages and errors, in the form that the client needs.

import { isUtf8 } from "node:buffer";
import type { Channel, ChannelModel, Message } from "amqplib";
import type { Fault } from "../messages.js";

const MESSAGE_BYTES = 8 << 20;

/** `closed` gives the broker's reason, if it was the broker that closed the channel. */
export async function openChannel(
  connection: ChannelModel,
): Promise<{ channel: Channel; closed: Promise<Fault> }> {
  const channel = await connection.createChannel();
  const closed = new Promise<Fault>((resolve) => {
    channel.on("error", (error) => resolve(explain(error)));
    channel.on("close", () => resolve(explain("the channel has closed")));
  });
  return { channel, closed };
}

/** Empty, and so not JSON, for a body that can be neither a job nor an answer. */
export function textOf({ content }: Message): string {
  return content.length <= MESSAGE_BYTES && isUtf8(content) ? content.toString() : "";
}

export function explain(error: unknown): Fault {
  const { code, message } = error as { code?: string | number; message?: string };
  const cause = message || String(code ?? error);
  const denied = (text: string): Fault => ({ code: "denied", message: text });
  if (code === 404) return { code: "not_found", message: cause };
  if (code === "ABORT_ERR") return { code: "unreachable", message: "the broker does not answer" };
  if (cause.includes("ACCESS_REFUSED")) {
    return denied(`${cause}; check the user, password and permissions`);
  }
  // amqplib does not pass on the broker's reason for this.
  if (cause.startsWith("Expected ConnectionOpenOk")) {
    return denied("the virtual host refused; check the URL's path, and the limit on connections");
  }
  if (/CERT|UNABLE_TO_/.test(String(code))) {
    return denied(`${cause}; check \`tls\`, or WARRENER_TLS_CA, _CERT and _KEY`);
  }
  return { code: "unreachable", message: cause };
}

/** For an action that fails only if its channel has closed, which is noticed elsewhere. */
export async function ifOpen(action: () => unknown): Promise<void> {
  try {
    await action();
  } catch {}
}
