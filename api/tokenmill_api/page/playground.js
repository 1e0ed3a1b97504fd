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
  #server;
  /** The `stream` and the `note` of the reply that is coming, if one is. */
  #running = null;

  constructor(server) {
    this.#server = server;
    byId("ask").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running) this.#send();
    });
    byId("send").addEventListener("click", (event) => isSecondClick(event) && event.preventDefault());
    byId("prompt").addEventListener("keydown", (event) => {
      const isSend = event.key === "Enter" && (event.ctrlKey || event.metaKey);
      if (isSend && !event.repeat) byId("ask").requestSubmit();
    });
    byId("stop").addEventListener("click", () => this.#stop());
    addEventListener("pagehide", () => this.#stop());
  }

  offer(models) {
    const select = byId("model");
    const chosen = select.value;
    if (models.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
    select.replaceChildren(...models.map((model) => new Option(model, model, false, model === chosen)));
  }

  /** For another key. A prompt that was typed under no key is nobody's secret, and stays. */
  startOver(server) {
    this.#stop();
    this.#clear();
    if (this.#server.key) byId("prompt").value = "";
    this.#server = server;
  }

  async #send() {
    const endpoint = ENDPOINTS[byId("endpoint").value];
    const stream = new JobStream(this.#server, endpoint.path, {
      ...endpoint.body(byId("prompt").value),
      model: byId("model").value || null,
      temperature: byId("temperature").valueAsNumber,
      max_tokens: byId("max-tokens").valueAsNumber,
    });
    const running = { stream, note: new WaitingNote(this.#server, stream) };
    this.#clear();
    this.#reply.begin();
    this.#setRunning(running);
    try {
      await this.#show(running, endpoint);
    } catch (error) {
      byId("problem").textContent = error.message;
    }
    if (this.#running === running) this.#finish();
  }

  async #show({ stream, note }, endpoint) {
    const timing = new Timing();
    for await (const { choices } of stream.chunks()) {
      for (const { logprobs, finish_reason: reason } of choices) {
        for (const token of logprobs ? endpoint.tokens(logprobs) : []) {
          note.reset();
          this.#reply.add(token);
          byId("timing").textContent = timing.count();
        }
        if (reason === "stop") this.#reply.markEnd();
        if (reason === "length") byId("timing").append(" · cut off at the limit");
      }
    }
  }

  #stop() {
    if (!this.#running) return;
    this.#running.stream.stop();
    this.#finish();
    byId("timing").append(byId("timing").textContent ? " · stopped" : "Stopped");
  }

  #finish() {
    this.#running.note.end();
    this.#reply.finish();
    this.#setRunning(null);
  }

  #clear() {
    this.#reply.clear();
    byId("problem").textContent = byId("timing").textContent = "";
  }

  /** Each button keeps its place. Neither is `disabled`, which would take the focus from it. */
  #setRunning(running) {
    this.#running = running;
    byId("send").ariaDisabled = String(running !== null);
    byId("stop").ariaDisabled = String(running === null);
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
