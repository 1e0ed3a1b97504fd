// For an admin: what each tenant has used of each model, over the last days.

const USAGE_POLL_MS = 5000;
const MOST_USAGE_ROWS = 200;
const DAY_MS = 86_400_000;
const USAGE_FIELDS = ["requests", "prompt_tokens", "cached_tokens", "output_tokens"];

class UsageView {
  #readAt = -Infinity;

  constructor(onPeriod) {
    byId("usage-days").addEventListener("change", () => {
      this.#readAt = -Infinity;
      onPeriod();
    });
  }

  clear() {
    this.#readAt = -Infinity;
    byId("usage-card").hidden = true;
    byId("usage").replaceChildren();
    byId("usage-total").replaceChildren();
  }

  async refresh(server) {
    if (performance.now() - this.#readAt < USAGE_POLL_MS) return;
    const days = byId("usage-days").value;
    const since = new Date(Date.now() - (days - 1) * DAY_MS).toISOString().slice(0, 10);
    const { data } = await server.json(`v1/admin/usage?since=${since}`);
    if (days !== byId("usage-days").value) return;
    this.#readAt = performance.now();

    const groups = [...Map.groupBy(data, ({ tenant, model }) => `${tenant} ${model}`).values()];
    groups.sort((a, b) => sumOf(b, "output_tokens") - sumOf(a, "output_tokens"));
    const rows = groups.slice(0, MOST_USAGE_ROWS).map((group) => {
      const [{ tenant, model }] = group;
      return usageRow(group, `${tenant} · ${model}`, tenant, element("small", {}, model));
    });
    if (groups.length > rows.length) rows.push(moreRow(groups.length - rows.length));
    fillTable("usage", rows, "Nothing was used in this period.");
    fillChildren(byId("usage-total"), groups.length > 1 ? [usageRow(data, "", "Total")] : []);
    byId("usage-card").hidden = false;
  }
}

function usageRow(days, title, ...name) {
  const figures = USAGE_FIELDS.map((field) => cell("number", formatCount(sumOf(days, field))));
  return row(element("td", { className: "name", title }, ...name), ...figures);
}
