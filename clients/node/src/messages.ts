// What passes between a client and the thread that keeps its connection.

import type { SecureContextOptions } from "node:tls";
import type { ErrorCode } from "./protocol.js";

export interface BrokerNode {
  protocol: string;
  hostname: string;
  port: number;
  vhost: string;
  username: string;
  password: string;
  heartbeat: number;
}

export interface ThreadSettings {
  nodes: BrokerNode[];
  namespace: string;
  name: string;
  tls: SecureContextOptions | undefined;
}

/** An error's class does not survive the trip between threads. */
export interface Fault {
  code: ErrorCode;
  message: string;
}

export type Verdict = "ack" | "requeue" | "reject";

export interface Publication {
  /** Its correlation id. */
  id: string;
  /** The header by which the coordinator knows a resend. */
  sequence?: string;
  text: string;
}

export const DURABLE_INBOX = "rpc";

export type Command =
  | ({ type: "publish"; inbox: string } & Publication)
  | { type: "bind"; binding: number; exchange: string }
  | { type: "check_reply_queue" }
  | { type: "consume"; consumer: number; queue: string; prefetch: number }
  | { type: "cancel"; consumer: number }
  | { type: "settle"; consumer: number; tag: number; verdict: Verdict }
  | { type: "close" };

export type Event =
  /** Calls can be published. Any that were published before may have been dropped. */
  | { type: "ready" }
  /** Calls cannot be published for now. */
  | { type: "stalled"; fault: Fault }
  /** The connection has ended, and all its claims with it. */
  | { type: "lost"; fault: Fault }
  | { type: "reply"; id: string | undefined; text: string }
  /** A message was for a fast inbox that has gone. */
  | { type: "returned"; inbox: string }
  | { type: "bound"; binding: number; fault?: Fault }
  | { type: "delivery"; consumer: number; tag: number; text: string }
  /** The broker has taken back what this consumer had not settled. */
  | { type: "consumer_ended"; consumer: number; fault: Fault };

export type Emit = (event: Event) => void;

export function noCoordinator(namespace: string): Fault {
  const cure = "start one with `warrener serve`";
  return { code: "no_coordinator", message: `no coordinator answers in \`${namespace}\`; ${cure}` };
}
