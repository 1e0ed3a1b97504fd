// Says what the playground's reply waits for, whenever its tokens stop coming.

const LOOK_MS = 500;
const QUIET_MS = 1000;

const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

function whyQueued(job) {
  const reason = job.waiting_reason;
  let wanted = "waiting for a worker to have room.";
  if (reason?.code === "no_worker") wanted = `waiting for a worker to start. ${reason.message}`;
  else if (reason) wanted = `waiting for a worker that can run it. ${reason.message}`;
  return job.attempts ? `The reply has lost its worker, and is ${wanted}` : capitalised(wanted);
}

/** Watches one reply, from its sending until `end`. */
class WaitingNote {
  #heardAt = performance.now();
  #hasTokens = false;
  #isOver = false;
  #lastWorker = null;
  #isTakenOver = false;
  #reason = "Waiting for the server to accept the request.";
  #timer;

  constructor(server, stream) {
    this.#timer = setInterval(() => this.#show(stream), LOOK_MS);
    this.#watch(server, stream);
  }

  /** A token has come. */
  reset() {
    this.#heardAt = performance.now();
    this.#hasTokens = true;
    this.#isTakenOver = false;
    this.#reason = "Waiting for the server.";
    this.#write("", "");
  }

  end() {
    this.#isOver = true;
    clearInterval(this.#timer);
    this.#write("", "");
  }

  /** Also while tokens come, so as to know which worker they came from. */
  async #watch(server, stream) {
    for (await sleep(LOOK_MS); !this.#isOver; await sleep(LOOK_MS)) {
      if (!stream.jobId || stream.outage || document.hidden) continue;
      this.#reason = await server.json(`v1/jobs/${stream.jobId}`).then(
        (job) => this.#whyQuiet(job),
        (error) => this.#whyCut(error),
      );
    }
  }

  #whyQuiet(job) {
    if (job.status === "queued") return whyQueued(job);
    if (job.status !== "in_progress") return "Waiting for the server to send the rest.";
    this.#isTakenOver ||= this.#lastWorker !== null && this.#lastWorker !== job.worker;
    this.#lastWorker = job.worker;
    const worker = `Waiting for worker ${job.worker}`;
    if (this.#isTakenOver) return `${worker}, which has taken over and is catching up.`;
    if (!this.#hasTokens) return `${worker} to read the prompt.`;
    return `${worker}, which has gone quiet. If it is lost, another goes on from here.`;
  }

  #whyCut(error) {
    if (error.status) return `Waiting for the server, which says: ${error.message}`;
    return "Waiting for the server, which is not answering. The reply goes on once it is back.";
  }

  #show({ outage }) {
    const quiet = performance.now() - this.#heardAt;
    if (quiet < QUIET_MS) return;
    this.#write(outage ? this.#whyCut(outage) : this.#reason, formatWholeSeconds(quiet / 1000));
  }

  #write(reason, time) {
    setText(byId("waiting"), reason);
    setText(byId("waited"), time);
  }
}
