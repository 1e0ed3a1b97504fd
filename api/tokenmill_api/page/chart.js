// A line chart of the last few minutes. Its x is in seconds before now, and its y from 0 to 1.

const SHORTEST_CHART_SECONDS = 30;
const LONGEST_CHART_SECONDS = 300;
// Readings further apart than this are not joined: the server was away, or the tab was hidden.
const CHART_GAP_SECONDS = 5;

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** A round number a little above `value`. */
function roundAbove(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].find((step) => step * power > value) * power;
}

class Chart {
  #readings = [];
  #figures;
  #top = element("span", {});
  #since = element("span", {});
  #plot = svgElement("svg", { preserveAspectRatio: "none", "aria-hidden": "true" });

  /** The card has a <b> for the latest value of each series. */
  constructor(card) {
    this.#figures = card.querySelectorAll(".figures b");
    const axis = (...labels) => element("div", { className: "axis" }, ...labels);
    card.append(axis(this.#top), this.#plot, axis(this.#since, element("span", {}, "now")));
  }

  add(values) {
    const now = Date.now() / 1000;
    this.#readings = this.#readings.filter(({ at }) => now - at <= LONGEST_CHART_SECONDS);
    this.#readings.push({ at: now, values });
    values.forEach((value, series) => (this.#figures[series].textContent = formatCount(value)));

    const seconds = Math.max(now - this.#readings[0].at, SHORTEST_CHART_SECONDS);
    const top = roundAbove(Math.max(...this.#readings.flatMap((reading) => reading.values)));
    this.#top.textContent = formatCount(top);
    this.#since.textContent = `${formatWholeSeconds(seconds)} ago`;
    this.#plot.setAttribute("viewBox", `${-seconds} 0 ${seconds} 1`);
    this.#plot.replaceChildren(
      svgElement("path", { class: "grid", d: [0, 0.5, 1].map((y) => `M${-seconds},${y}H0`).join("") }),
      ...values.map((_, series) => this.#series(series, now, top)),
    );
  }

  #series(series, now, top) {
    let line = "";
    let area = "";
    for (const run of this.#runs()) {
      const points = run.map(({ at, values }) => `${at - now},${1 - values[series] / top}`);
      line += `M${points.join("L")}`;
      area += `M${points.join("L")}V1H${run[0].at - now}Z`;
    }
    return svgElement(
      "g",
      { class: `series-${series}` },
      svgElement("path", { class: "area", d: series === 0 ? area : "" }),
      svgElement("path", { class: "line", d: line }),
    );
  }

  #runs() {
    const runs = [];
    let previous = -Infinity;
    for (const reading of this.#readings) {
      if (reading.at - previous > CHART_GAP_SECONDS) runs.push([]);
      runs.at(-1).push(reading);
      previous = reading.at;
    }
    return runs;
  }
}
