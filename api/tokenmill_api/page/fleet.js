// Shows /v1/fleet.

const MOST_WORKER_ROWS = 100;

const shortName = (model) => model.split("/").at(-1);
const sumOf = (items, field) => items.reduce((total, item) => total + item[field], 0);

function showHealth(text, tone) {
  setText(byId("health"), text);
  byId("health").dataset.tone = tone;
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
    if (workers.length > rows.length) rows.push(moreRow(workers.length - rows.length));
    fillTable("workers", rows, "No worker is running. Jobs wait in their queues until one is.");
    const queueRows = queues.map((queue) => queueRow(queue, models.length > 1));
    fillTable("queues", queueRows, "This server has no models.");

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
