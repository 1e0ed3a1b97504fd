// Requests to the front end. Paths are relative, so a proxy may add a prefix.

const POLL_TIMEOUT_MS = 10_000;

class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** The front end, as one key sees it. The key may be null. */
class Server {
  #closing = new AbortController();

  constructor(key) {
    this.key = key;
  }

  get isClosed() {
    return this.#closing.signal.aborted;
  }

  /** Makes every `json` fail, so that no answer to this key arrives under the next. */
  close() {
    this.#closing.abort();
  }

  async request(path, options) {
    const headers = { ...options.headers, ...(this.key && { authorization: `Bearer ${this.key}` }) };
    const response = await fetch(path, { ...options, headers, cache: "no-store" });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    throw new ServerError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
  }

  async json(path, method = "GET") {
    const signal = AbortSignal.any([this.#closing.signal, AbortSignal.timeout(POLL_TIMEOUT_MS)]);
    try {
      return await (await this.request(path, { method, signal })).json();
    } catch (error) {
      throw error.status ? error : new ServerError("The server is not answering");
    }
  }
}
