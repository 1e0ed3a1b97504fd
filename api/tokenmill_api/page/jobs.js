// The recent jobs. A row opens to the whole job, and stays for as long as it is open or has focus.

const RECENT_JOBS = 8;
const TONE_OF_STATUS = { in_progress: "busy", completed: "good", failed: "bad", expired: "bad" };

const hasEnded = (job) => !["queued", "in_progress"].includes(job.status);
const timeUntil = (job, time) => (time ? formatSeconds(time - job.created_at) : "–");

class JobsView {
  #body = byId("jobs");
  #empty = emptyRow("");
  #rows = new Map();

  constructor(onFilter) {
    byId("job-status").addEventListener("change", () => {
      this.clear();
      onFilter();
    });
  }

  clear() {
    this.#rows.clear();
    this.#body.replaceChildren();
  }

  /** An admin sees every tenant's jobs. */
  async refresh(server, isAdmin) {
    const path = isAdmin ? "v1/admin/jobs" : "v1/jobs";
    const status = byId("job-status").value;
    const { data } = await server.json(`${path}?limit=${RECENT_JOBS}${status && `&status=${status}`}`);
    if (status !== byId("job-status").value) return;

    byId("jobs-table").classList.toggle("of-all-tenants", isAdmin);
    const listed = new Set(data.map(({ id }) => id));
    for (const job of data) {
      if (!this.#rows.has(job.id)) this.#add(job.id, new JobRow(server, `${path}/${job.id}`, job.id));
      this.#rows.get(job.id).show(job);
    }
    const unlisted = [...this.#rows.keys()].filter((id) => !listed.has(id));
    for (const id of unlisted.filter((id) => !this.#rows.get(id).isInUse)) {
      this.#rows.get(id).remove();
      this.#rows.delete(id);
    }
    setText(this.#empty.firstChild, status ? "No such jobs." : "No jobs yet.");
    if (this.#rows.size) this.#empty.remove();
    else this.#body.append(this.#empty);
    await Promise.all(unlisted.map((id) => this.#rows.get(id)?.refresh()));
  }

  /** Ids sort by age. No other row is moved, since that would cost it its focus. */
  #add(id, added) {
    const next = [...this.#rows.keys()].filter((other) => other < id).sort().at(-1);
    this.#body.insertBefore(added.summary, this.#rows.get(next)?.summary ?? null);
    this.#rows.set(id, added);
  }
}

class JobRow {
  summary = element("tr", { className: "job" });
  #toggle = element("button", { type: "button", className: "toggle mono", ariaExpanded: "false" });
  #facts = element("dl", {});
  #cancel = element("button", { type: "button" }, "Cancel job");
  #problem = element("p", { className: "problem", role: "alert" });
  #details = element("tr", { className: "details" });
  #server;
  #path;
  #job = null;

  constructor(server, path, id) {
    this.#server = server;
    this.#path = path;
    this.#toggle.append(element("span", {}, id));
    this.summary.append(cell("id", this.#toggle));
    const panel = element("div", {}, this.#facts, this.#cancel, this.#problem);
    this.#details.append(element("td", { colSpan: 99 }, panel));
    this.summary.addEventListener("click", () => this.#setOpen(!this.#details.isConnected));
    this.#cancel.addEventListener("click", (event) => isSecondClick(event) || this.#cancelJob());
  }

  get isInUse() {
    return this.#details.isConnected || this.summary.contains(document.activeElement);
  }

  remove() {
    this.summary.remove();
  }

  show(job) {
    if (this.#job && hasEnded(this.#job)) return; // an ending is final, so this is no newer
    this.#job = job;
    fillChildren(this.summary, [this.summary.firstChild, ...jobCells(job)]);
    fillChildren(this.#facts, jobFacts(job));
    if (!hasEnded(job)) return;
    setText(this.#problem, "");
    this.#hideCancel();
  }

  /** For a job that the list no longer has. */
  async refresh() {
    if (this.#cancel.hidden) return;
    try {
      this.show(await this.#server.json(this.#path));
    } catch (error) {
      if (error.status !== 404) throw error;
      setText(this.#problem, error.message);
      this.#hideCancel();
    }
  }

  #setOpen(isOpen) {
    this.#toggle.ariaExpanded = String(isOpen);
    if (isOpen) this.summary.after(this.#details);
    else this.#details.remove();
  }

  #hideCancel() {
    if (document.activeElement === this.#cancel) this.#toggle.focus();
    this.#cancel.hidden = true;
  }

  async #cancelJob() {
    setText(this.#problem, "");
    try {
      this.show(await this.#server.json(`${this.#path}/cancel`, "POST"));
    } catch (error) {
      setText(this.#problem, `Could not cancel it. ${error.message}`);
    }
  }
}

function jobCells(job) {
  const tenant = job.tenant ?? ""; // only an admin is told
  const properties = { className: "badge", title: (job.error ?? job.waiting_reason)?.message ?? "" };
  const status = element("span", properties, job.status.replace("_", " "));
  status.dataset.tone = TONE_OF_STATUS[job.status] ?? "";
  return [
    cell("", status),
    element("td", { className: "tenant clipped", title: tenant }, tenant),
    element("td", { className: "from-tablet clipped", title: job.model }, shortName(job.model)),
    cell("from-desktop", job.url.replace("/v1/", "")),
    cell("from-desktop", job.lane),
    cell("number from-tablet", formatCount(job.progress.generated_tokens)),
    cell("number from-desktop", timeUntil(job, job.first_token_at)),
    cell("number from-tablet", timeUntil(job, job.ended_at)),
    cell("number from-desktop", formatCount(job.attempts)),
  ];
}

function jobFacts(job) {
  const fact = (name, value, className = "") =>
    element("div", { className }, element("dt", {}, name), element("dd", {}, value));
  const cause = (name, { code, message }, className) =>
    fact(name, message ? `${code}: ${message}` : code, className);
  const metadata = Object.entries(job.metadata ?? {}).map(([name, value]) => `${name}: ${value}`);
  return [
    job.waiting_reason && cause("Waiting", job.waiting_reason, "whole"),
    job.error && cause("Error", job.error, "whole error"),
    fact("Created", formatTime(job.created_at)),
    fact("Started after", timeUntil(job, job.started_at)),
    fact("First token after", timeUntil(job, job.first_token_at)),
    fact("Ended after", timeUntil(job, job.ended_at)),
    hasEnded(job)
      ? fact("Kept until", formatTime(job.retained_until))
      : fact("Deadline", formatTime(job.deadline_at)),
    fact("Attempts", formatCount(job.attempts)),
    fact("Tokens", formatCount(job.progress.generated_tokens)),
    fact("Worker", job.worker ?? "–"),
    job.tenant && fact("Tenant", job.tenant),
    fact("Lane", job.lane),
    fact("Endpoint", job.url, "double"),
    fact("Model", job.model, "double"),
    fact("Id", job.id, "whole"),
    metadata.length > 0 && fact("Metadata", metadata.join("\n"), "whole"),
  ].filter(Boolean);
}
