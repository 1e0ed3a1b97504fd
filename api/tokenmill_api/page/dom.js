// The files of this folder are joined into one module, in the order that __init__.py gives.
// Text only ever enters the page as text nodes: the page's policy refuses every other way.

const byId = (id) => document.getElementById(id);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** By then the first click has had its effect, and another button may be under the pointer. */
const isSecondClick = (event) => event.detail > 1;

/** Writes only a change, since a screen reader announces each write. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const cell = (className, ...children) => element("td", { className }, ...children);
const row = (...cells) => element("tr", {}, ...cells);
const emptyRow = (text) => row(element("td", { className: "empty", colSpan: 99 }, text));
const moreRow = (count) => row(cell("muted", `and ${formatCount(count)} more`));

function meter(share) {
  const fill = element("i", {});
  fill.style.width = `${100 * Math.min(share, 1)}%`;
  return element("span", { className: "meter" }, fill);
}

/** Leaves equal children alone, so that a selection or a tooltip in them survives. */
function fillChildren(parent, children) {
  children.forEach((fresh, index) => {
    const old = parent.children[index];
    if (!old) parent.append(fresh);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  while (parent.children.length > children.length) parent.lastElementChild.remove();
}

function fillTable(id, rows, whenEmpty) {
  fillChildren(byId(id), rows.length ? rows : [emptyRow(whenEmpty)]);
}

const formatCount = (count) => Math.round(count).toLocaleString("en");

function formatSeconds(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 90) return `${seconds.toFixed(1)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return `${(seconds / 3600).toFixed(1)} h`;
}

const formatWholeSeconds = (seconds) =>
  seconds < 90 ? `${Math.round(seconds)} s` : formatSeconds(seconds);

/** In the browser's time zone. */
function formatTime(unixSeconds) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit" };
  return new Date(1000 * unixSeconds).toLocaleString("en", { ...parts, hourCycle: "h23" });
}
