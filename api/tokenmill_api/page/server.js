// Requests to the front end, and the API key. Paths are relative, so a proxy may add a prefix.

const KEY_ITEM = "tokenmill-api-key";
const POLL_TIMEOUT_MS = 10_000;

class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, options, key = sessionStorage.getItem(KEY_ITEM)) {
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ServerError(body?.error?.message ?? `HTTP ${response.status}`, response.status);
}

async function getJson(path, key) {
  return (await request(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }, key)).json();
}

/** The data of each server-sent event. A stream that ends before [DONE] was cut off. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the reply was whole.");
}

class KeyDialog {
  #resolve = () => {};

  constructor() {
    byId("change-key").hidden = !sessionStorage.getItem(KEY_ITEM);
    byId("change-key").addEventListener("click", () => byId("key-dialog").showModal());
    byId("key-form").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(byId("key").value.trim());
    });
  }

  /** Resolves once the server has accepted a key. */
  ask() {
    byId("change-key").hidden = false;
    if (!byId("key-dialog").open) byId("key-dialog").showModal();
    return new Promise((resolve) => (this.#resolve = resolve));
  }

  async #submit(key) {
    try {
      // No key has other characters, and fetch would throw on them.
      if (!/^[!-~]+$/.test(key)) throw new ServerError("", 401);
      await getJson("v1/models", key);
    } catch (error) {
      const isRefused = error.status === 401;
      byId("key-problem").textContent = isRefused ? "That key was not accepted." : error.message;
      return;
    }
    sessionStorage.setItem(KEY_ITEM, key);
    byId("key").value = byId("key-problem").textContent = "";
    byId("key-dialog").close();
    this.#resolve();
  }
}
