// Shows /v1/fleet and /v1/jobs.

const MOST_WORKER_ROWS = 100;
const TONE_OF_STATUS = { in_progress: "busy", completed: "good", failed: "bad", expired: "bad" };

const shortName = (model) => model.split("/").at(-1);
const sumOf = (items, field) => items.reduce((total, item) => total + item[field], 0);

function showHealth(text, tone) {
  const badge = byId("health");
  if (badge.textContent !== text) badge.textContent = text; // a screen reader announces each write
  badge.dataset.tone = tone;
}

class FleetView {
  #tokens = new Chart(byId("tokens-chart"));
  #jobs = new Chart(byId("jobs-chart"));
  #workers = new Chart(byId("workers-chart"));

  show({ workers, queues, models, unserved }) {
    const waiting = sumOf(queues, "waiting");
    this.#tokens.add([sumOf(workers, "tokens_per_second")]);
    this.#jobs.add([sumOf(queues, "unfinished") - waiting, waiting]);
    this.#workers.add([workers.length, sumOf(models, "wanted_workers")]);

    const rows = workers.slice(0, MOST_WORKER_ROWS).map(workerRow);
    if (workers.length > rows.length) {
      rows.push(row(cell("muted", `and ${formatCount(workers.length - rows.length)} more`)));
    }
    fillTable("workers", rows, "No worker is running. Jobs wait in their queues until one is.");
    fillTable("queues", queues.map((queue) => queueRow(queue, models.length > 1)), "");

    if (models.some((model) => model.wanted_workers && !model.live_workers)) {
      showHealth("Waiting for a worker", "busy");
    } else if (unserved.length) showHealth(unserved[0].message, "bad");
    else if (workers.length) showHealth("Serving", "good");
    else showHealth("No workers", "");
  }
}

function workerRow(worker) {
  const facts = [worker.device, shortName(worker.model), ...(worker.is_draining ? ["draining"] : [])];
  const about = element("small", {}, facts.join(" · "));
  return row(
    element("td", { className: "name", title: worker.id }, worker.id, about),
    cell(
      "",
      `${worker.running_sequences} / ${worker.max_batch}`,
      meter(worker.running_sequences / worker.max_batch),
    ),
    cell("", `${Math.round(100 * worker.kv_usage)}%`, meter(worker.kv_usage)),
    cell("number", formatCount(worker.tokens_per_second)),
  );
}

function queueRow(queue, namesModel) {
  return row(
    cell(namesModel ? "name" : "", queue.lane, namesModel ? element("small", {}, queue.model) : ""),
    cell("number", formatCount(queue.unfinished - queue.waiting)),
    cell("number", formatCount(queue.waiting)),
    cell("number", queue.waiting ? formatSeconds(queue.oldest_waiting_seconds) : "–"),
  );
}

function showJobs(jobs) {
  fillTable("jobs", jobs.map(jobRow), "No jobs yet.");
}

function jobRow(job) {
  const until = (time) => (time ? formatSeconds(time - job.created_at) : "–");
  const properties = { className: "badge", title: (job.error ?? job.waiting_reason)?.message ?? "" };
  const status = element("span", properties, job.status.replace("_", " "));
  status.dataset.tone = TONE_OF_STATUS[job.status] ?? "";
  return row(
    cell("mono id", job.id),
    cell("", status),
    element("td", { title: job.model }, shortName(job.model)),
    cell("", job.url.replace("/v1/", "")),
    cell("", job.lane),
    cell("number", formatCount(job.progress.generated_tokens)),
    cell("number", until(job.first_token_at)),
    cell("number", until(job.ended_at)),
    cell("number", formatCount(job.attempts)),
  );
}
