// The options of `Client.connect`, with the variables that the `warrener` command reads.

import { readFileSync } from "node:fs";
import { hostname } from "node:os";
import { basename } from "node:path";
import { createSecureContext, rootCertificates, type SecureContextOptions } from "node:tls";
import { refuseUnknown } from "./errors.js";
import type { Log } from "./log.js";
import type { BrokerNode, ThreadSettings } from "./messages.js";
import { type Duration, seconds } from "./protocol.js";

type Pem = string | Uint8Array;

export interface ConnectOptions {
  /** Default: `WARRENER_NAMESPACE`, else `warrener`. */
  namespace?: string;
  /** What the management UI shows. Default: the program, host and process id. */
  name?: string;
  /** A frozen process is found dead within three. Default: `WARRENER_HEARTBEAT`, the URL's, 5 s. */
  heartbeat?: Duration;
  /** How long a call may go unanswered, besides its `wait`. Default: 30 s. */
  timeout?: Duration;
  /** For `amqps`. Default: the files in `WARRENER_TLS_CA`, `_CERT` and `_KEY`. */
  tls?: { ca?: Pem | Pem[]; cert?: Pem; key?: Pem; passphrase?: string };
  /** Gets each warning. Default: standard error. */
  log?: (message: string) => void;
}

/** @internal */
export interface Settings {
  thread: ThreadSettings;
  timeout: number;
  log: Log;
}

const variable = (name: string) => process.env[`WARRENER_${name}`] || undefined;

/** @internal */
export function readSettings(url: string | undefined, options: ConnectOptions): Settings {
  const {
    namespace = variable("NAMESPACE") ?? "warrener",
    name = `${basename(process.argv[1] ?? "node")}@${hostname()}:${process.pid}`,
    heartbeat = variable("HEARTBEAT"),
    timeout = 30,
    tls = tlsFromFiles(),
    log = (message) => console.warn("warrener: %s", message),
    ...unknown
  } = options;
  refuseUnknown(unknown);
  if (url !== undefined && typeof url !== "string") {
    throw new TypeError("the URL comes first; write Client.connect(undefined, options) for none");
  }
  if (!/^[\w-]{1,100}$/.test(namespace)) {
    throw new TypeError("a namespace is 1 to 100 of A-Z a-z 0-9 _ -");
  }
  if (!(seconds(timeout) > 0)) throw new TypeError("`timeout` is in seconds, and more than 0");

  // A password may hold commas too, so split only at a comma that a scheme follows.
  const urls = (url || variable("AMQP_URL") || "amqp://localhost").trim().split(/,\s*(?=amqps?:)/);
  const nodes = urls.map((text) => readNode(text, heartbeat, Boolean(url)));
  if (tls && nodes.some((node) => node.protocol === "amqp")) {
    throw new TypeError("TLS is set up, but an amqp:// URL is not encrypted; write amqps://");
  }
  // Throws now for a key that cannot be used.
  if (tls) createSecureContext(tls as SecureContextOptions);
  const thread = { nodes, namespace, name, tls: tls as SecureContextOptions | undefined };
  return { thread, timeout: seconds(timeout), log };
}

function readNode(text: string, heartbeat: Duration | undefined, isArgument: boolean): BrokerNode {
  const { url, username, password } = parseUrl(text);
  const interval = seconds(heartbeat ?? url.searchParams.get("heartbeat") ?? 5);
  if (Number.isNaN(interval)) throw new TypeError('a heartbeat is seconds, or text such as "10s"');
  // A password in an argument wins, so that one process can log in to a second broker.
  const filed = isArgument && password ? undefined : readFile("PASSWORD_FILE");
  return {
    protocol: url.protocol.slice(0, -1),
    hostname: url.hostname.replace(/^\[|\]$/g, ""),
    port: Number(url.port) || (url.protocol === "amqps:" ? 5671 : 5672),
    vhost: url.pathname.slice(1),
    username: username || "guest",
    password: filed?.replace(/[\r\n]+$/, "") ?? (password || "guest"),
    // With no heartbeat, a frozen process would never be found dead.
    heartbeat: Math.min(Math.max(1, Math.ceil(interval)), 65_535),
  };
}

function parseUrl(text: string): { url: URL; username: string; password: string } {
  try {
    const url = new URL(text);
    // An "@" after the host means that part of the password was taken for the host.
    if (
      /^amqps?:$/.test(url.protocol) &&
      url.host &&
      !/@/.test(url.pathname + url.search + url.hash)
    ) {
      const [username, password] = [url.username, url.password];
      return {
        url,
        username: decodeURIComponent(username),
        password: decodeURIComponent(password),
      };
    }
  } catch {
    // The parser's own error quotes the URL, password and all.
  }
  throw new TypeError(
    "the AMQP URL cannot be read; write it as amqp://user:password@host:5672/%2f, " +
      "with any special character percent-encoded",
  );
}

function tlsFromFiles(): ConnectOptions["tls"] {
  const [ca, cert, key] = ["TLS_CA", "TLS_CERT", "TLS_KEY"].map(readFile);
  if (!cert !== !key) throw new TypeError("set WARRENER_TLS_CERT and WARRENER_TLS_KEY, or neither");
  if (ca === undefined && !cert) return undefined;
  return { ca: ca === undefined ? undefined : [...rootCertificates, ca], cert, key };
}

function readFile(name: string): string | undefined {
  const path = variable(name);
  try {
    return path && readFileSync(path, "utf8");
  } catch (error) {
    throw new TypeError(`WARRENER_${name}: cannot read its file: ${(error as Error).message}`);
  }
}
