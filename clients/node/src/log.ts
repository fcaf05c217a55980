// What a log may show. A URL's path or query is often its only secret.

export type Log = (message: string) => void;

const URL_PARTS = /\b([a-z][\w+.-]{0,30}:\/\/)(?:[^/?#\s]*@)?([\w.:%[\]-]*)\S*/gi;

/** Cuts each URL in the text to its origin, and hides the path and the query of `url`. */
export function redact(text: string, url: string): string {
  let shown = text;
  if (URL.canParse(url) && url.includes("://")) {
    const { protocol, host, pathname, search } = new URL(url);
    shown = shown.replaceAll(url, () => `${protocol}//${host}`).replace(URL_PARTS, "$1$2");
    // Some HTTP libraries quote a path apart from its host.
    if ((pathname + search).length > 1) shown = shown.replaceAll(pathname + search, "/...");
  }
  // A control character could steer the terminal.
  return shown.replace(URL_PARTS, "$1$2").replace(/[^\P{Cc}\n]/gu, "\ufffd");
}

/** An error can quote any part of its job's URL or payload. */
export function showError(text: string, job: { url: string; sensitive?: boolean }): string {
  return job.sensitive ? "(hidden, as the job is sensitive)" : redact(text, job.url);
}

/** Names a job by its key and its URL's origin. */
export function nameJob(url: string, key: string): string {
  return URL.canParse(url) && url.includes("://") ? `${redact(url, url)} (${key})` : key;
}
