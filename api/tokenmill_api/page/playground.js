// Sends a prompt and streams the reply into a ReplyView.

const ALTERNATIVES = 5;

const ENDPOINTS = {
  chat: {
    path: "v1/chat/completions",
    body: (content) => ({
      messages: [{ role: "user", content }],
      logprobs: true,
      top_logprobs: ALTERNATIVES,
    }),
    tokens: (logprobs) => logprobs.content,
  },
  completions: {
    path: "v1/completions",
    body: (prompt) => ({ prompt, logprobs: ALTERNATIVES }),
    tokens: (logprobs) =>
      logprobs.tokens.map((token, index) => ({
        token,
        bytes: bytesOfName(token),
        logprob: logprobs.token_logprobs[index],
        top_logprobs: Object.entries(logprobs.top_logprobs[index])
          .map(([token, logprob]) => ({ token, logprob }))
          .sort((a, b) => b.logprob - a.logprob),
      })),
  },
};

/** Completions spell part of a character as `bytes:\xe9\x9b`. */
function bytesOfName(name) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return [...new TextEncoder().encode(name)];
  return name.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
}

class Playground {
  #reply = new ReplyView();
  #running = null;

  constructor() {
    byId("ask").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running) this.#send();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").requestSubmit();
    });
    // Hanging up is what cancels the job.
    byId("stop").addEventListener("click", () => this.#running?.abort());
  }

  offer(models) {
    const select = byId("model");
    if (models.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
    select.replaceChildren(...models.map((model) => new Option(model, model)));
  }

  async #send() {
    this.#setRunning(new AbortController());
    byId("problem").textContent = byId("timing").textContent = "";
    this.#reply.begin();
    try {
      await this.#stream(ENDPOINTS[byId("endpoint").value], this.#running.signal);
    } catch (error) {
      if (!this.#running.signal.aborted) byId("problem").textContent = error.message;
    } finally {
      this.#reply.finish();
      this.#setRunning(null);
    }
  }

  async #stream(endpoint, signal) {
    const body = JSON.stringify({
      ...endpoint.body(byId("prompt").value),
      model: byId("model").value || null,
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
      stream: true,
    });
    const headers = { "content-type": "application/json" };
    const timing = new Timing();
    const response = await request(endpoint.path, { method: "POST", headers, body, signal });
    for await (const { error, choices } of readEvents(response)) {
      if (error) throw new Error(error.message);
      for (const { logprobs, finish_reason: reason } of choices) {
        for (const token of logprobs ? endpoint.tokens(logprobs) : []) {
          this.#reply.add(token);
          byId("timing").textContent = timing.count();
        }
        if (reason === "stop") this.#reply.markEnd();
        if (reason === "length") byId("timing").append(" · cut off at the limit");
      }
    }
  }

  #setRunning(controller) {
    this.#running = controller;
    byId("send").hidden = controller !== null;
    byId("stop").hidden = controller === null;
  }
}

class Timing {
  #sentAt = performance.now();
  #firstAt = null;
  #tokens = 0;

  /** Counts a token, and describes the reply so far. */
  count() {
    const now = performance.now();
    this.#firstAt ??= now;
    this.#tokens += 1;
    const parts = [
      `${formatCount(this.#tokens)} ${this.#tokens === 1 ? "token" : "tokens"}`,
      `first after ${formatSeconds((this.#firstAt - this.#sentAt) / 1000)}`,
    ];
    const seconds = (now - this.#firstAt) / 1000;
    if (seconds > 0.05) parts.push(`${formatCount((this.#tokens - 1) / seconds)} tokens/s`);
    return parts.join(" · ");
  }
}
