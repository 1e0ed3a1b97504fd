// The files of this folder are joined into one module, in the order that __init__.py gives.
// Text only ever enters the page as text nodes: the page's policy refuses every other way.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const cell = (className, ...children) => element("td", { className }, ...children);
const row = (...cells) => element("tr", {}, ...cells);

function meter(share) {
  const fill = element("i", {});
  fill.style.width = `${100 * Math.min(share, 1)}%`;
  return element("span", { className: "meter" }, fill);
}

/** Leaves equal rows alone, so that a selection or a tooltip in them survives. */
function fillTable(id, rows, whenEmpty) {
  const body = byId(id);
  if (!rows.length) rows = [row(element("td", { className: "empty", colSpan: 99 }, whenEmpty))];
  rows.forEach((fresh, index) => {
    const old = body.rows[index];
    if (!old) body.append(fresh);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  while (body.rows.length > rows.length) body.deleteRow(-1);
}

const formatCount = (count) => Math.round(count).toLocaleString("en");

function formatSeconds(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 90) return `${seconds.toFixed(1)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}
