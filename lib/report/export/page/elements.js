"use strict";

// Strings become text nodes, so nothing from the report is ever parsed as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const drawn = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const soft = (text) => html("p", { class: "soft" }, text);
const badge = (word) => html("span", { class: `badge ${word}` }, word);
const card = (id, title, ...children) => html("section", { id }, html("h2", {}, title), children);
const wide = (section) => section && fill(section, { class: "wide" }, []);
const repro = (command) => command && html("pre", { class: "repro" }, command);

// A report has strings for the numbers that are not finite.
function figure(value) {
  if (typeof value !== "number") return String(value ?? "-");
  const size = Math.abs(value);
  return size !== 0 && (size < 1e-3 || size >= 1e6)
    ? value.toExponential(1).replace(".0e", "e")
    : String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds >= 1) return `${figure(seconds)} s`;
  return seconds >= 1e-3 ? `${figure(seconds * 1e3)} ms` : `${figure(seconds * 1e6)} \u00b5s`;
}

function chooser(label, choices, chosen, onChoice) {
  const select = html("select", { "aria-label": label }, choices.map((choice) => html("option", {}, choice)));
  select.selectedIndex = chosen;
  select.onchange = () => onChoice(select.selectedIndex);
  return html("label", {}, `${label} `, select);
}

// Fills `holder` a page at a time, so that thousands of cases stay quick.
function paged(holder, items, pageLength, render) {
  let shown = 0;
  const more = html("button", {});
  more.onclick = () => {
    holder.append(...items.slice(shown, shown + pageLength).map(render));
    shown += pageLength;
    more.textContent = `Show more of the other ${items.length - shown}`;
    more.hidden = shown >= items.length;
  };
  more.onclick();
  return more;
}

function pagedTable(heads, items, pageLength, cellsOf) {
  const body = html("tbody", {});
  const more = paged(body, items, pageLength, (item) => html("tr", {}, cellsOf(item)));
  const head = html("thead", {}, html("tr", {}, heads.map((text) => html("th", { class: text.figure ? "figure" : "" }, text.figure ?? text))));
  return [html("table", { class: "list" }, head, body), more];
}

const cell = (...children) => html("td", {}, children);
const figureCell = (text) => html("td", { class: "figure" }, text);
