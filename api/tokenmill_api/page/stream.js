// A streamed request that outlives its connection. See "Resuming a stream" in docs/jobs.md.

const RETRY_MS = 500;
// Three keep-alives, at their default interval. A needless reconnection loses nothing.
const LONGEST_SILENCE_MS = 30_000;

/** Whether the same request may succeed later. An error with no status is the network's. */
const isPassing = (error) => [undefined, 408, 502, 503, 504].includes(error.status);

// crypto.randomUUID exists only over HTTPS and on loopback.
const randomName = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

class JobStream {
  jobId = null;
  /** The error that cut the connection, until there is another connection. */
  outage = null;
  #server;
  #path;
  #submission;
  #received = 0;
  #connection = null;
  #isStopped = false;

  constructor(server, path, body) {
    // With this key, a second try finds the first try's job, and a cut does not cancel it.
    const headers = { "content-type": "application/json", "idempotency-key": randomName() };
    this.#server = server;
    this.#path = path;
    this.#submission = { method: "POST", headers, body: JSON.stringify({ ...body, stream: true }) };
  }

  /** Each of the job's chunks, once. Throws if the request is refused or the job fails. */
  async *chunks() {
    while (!this.#isStopped) {
      try {
        return yield* this.#read();
      } catch (error) {
        if (this.#isStopped) return;
        if (!isPassing(error)) {
          if (this.jobId) this.stop(); // some errors end only the stream
          throw error;
        }
        this.outage = error;
        await sleep(RETRY_MS);
      }
    }
  }

  /** Ends `chunks` and cancels the job: now, or once the server is back. */
  async stop() {
    this.#isStopped = true;
    this.#connection?.abort();
    for (;;) {
      const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
      try {
        // A request that got no answer may still have made a job, whose id only asking again gives.
        if (!this.jobId) (await this.#open(signal)).body.cancel();
        const options = { method: "POST", signal, keepalive: true };
        await this.#server.request(`v1/jobs/${this.jobId}/cancel`, options);
        return;
      } catch (error) {
        if (!isPassing(error)) return;
        await sleep(RETRY_MS);
      }
    }
  }

  async #open(signal) {
    if (this.jobId) {
      const headers = this.#received ? { "last-event-id": this.#received - 1 } : {};
      return this.#server.request(`v1/jobs/${this.jobId}/events`, { headers, signal });
    }
    const response = await this.#server.request(this.#path, { ...this.#submission, signal });
    this.jobId = response.headers.get("x-job-id");
    return response;
  }

  /** One connection's chunks. A stream that ends before [DONE] was cut off. */
  async *#read() {
    const connection = (this.#connection = new AbortController());
    const unlessSilent = (promise) => {
      const timer = setTimeout(() => connection.abort(), LONGEST_SILENCE_MS);
      return promise.finally(() => clearTimeout(timer));
    };
    const response = await unlessSilent(this.#open(connection.signal));
    this.outage = null;
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (;;) {
      const piece = await unlessSilent(reader.read());
      if (piece.done || this.#isStopped) throw new Error("The stream was cut off.");
      const lines = (rest + piece.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((line) => line.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        // A stopping front end's last word is not one of the job's events.
        if (chunk.error?.code === "front_end_stopping") throw new Error(chunk.error.message);
        if (chunk.error) throw new ServerError(chunk.error.message, 500);
        this.#received += 1;
        yield chunk;
      }
    }
  }
}
