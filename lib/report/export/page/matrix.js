// Of the pairs that fit a page: the one that parts the verdicts best, and then fills the most cells
// with the fewest gaps.
function fullestPair(cases, keys) {
  const sample = cases.slice(0, 2000);
  const values = keys.map(([, valueOf]) => sample.map(valueOf));
  const sizes = values.map((list) => distinct(list).length);
  const hasSuites = sizes[0] > 1;
  let best = { score: -Infinity, pair: [keys.length - 1, 0] };
  for (const row of hasSuites ? [0] : keys.keys()) {
    for (const column of keys.keys()) {
      if (row === column || sizes[column] > 8 || (sizes[row] > 20 && !hasSuites)) continue;
      const places = values[row].map((value, index) => `${value}\n${values[column][index]}`);
      const filled = distinct(places).length;
      const mixed = distinct(places.map((place, index) => `${place}\n${sample[index].status}`)).length - filled;
      const fullness = filled ** 2 / (sizes[row] * sizes[column]);
      const score = fullness * (1 - 0.9 * Math.min(1, mixed / filled)) - sizes[column] / 100;
      if (score > best.score) best = { score, pair: [row, column] };
    }
  }
  return best.pair;
}

// `view` has the chosen axes and cell; `change` takes a part of a new one.
function matrixCard(cases, view, change) {
  const keys = [["suite", (test) => test.suite],
    ...varyingIn(cases).map((axis) => [report.axes[axis], (test) => test.axes[axis]])];
  const names = keys.map(([name]) => name);
  const [row, column] = fullestPair(cases, keys).map((usual, side) => {
    const chosen = names.indexOf([view.row, view.column][side]);
    return chosen < 0 ? usual : chosen;
  });
  const [rowOf, columnOf] = [keys[row][1], keys[column][1]];
  const [rows, columns] = [distinct(cases.map(rowOf)), distinct(cases.map(columnOf))];
  const cells = new Map();
  for (const test of cases) {
    const key = JSON.stringify([rowOf(test), columnOf(test)]);
    cells.set(key, cells.get(key) ?? []).get(key).push(test);
  }
  const button = (key) => {
    const own = cells.get(key);
    if (!own) return null;
    const worst = [...own].sort(byStatus)[0].status;
    const count = own.filter((test) => test.status === worst).length;
    const isUnjudged = worst === "pass" && own.some((test) => test.drift_unjudged);
    const isChosen = view.cell?.key === key;
    return html("button", {
      class: isUnjudged ? "skip" : worst, title: counts(own), "aria-pressed": isChosen,
      onclick: () => change({ cell: isChosen ? null : { key, cases: own } }),
    }, own.length === 1 ? worst : `${count}${count < own.length ? `/${own.length}` : ""} ${worst}`,
    isUnjudged && ", no drift verdict");
  };
  const most = 200;
  return card("matrix", "Verdicts",
    html("div", { class: "controls" },
      chooser("Rows", names, row, (index) => change({ row: names[index], cell: null })),
      chooser("Columns", names, column, (index) => change({ column: names[index], cell: null }))),
    html("div", { class: "scroll" }, html("table", { class: "matrix" },
      html("thead", {}, html("tr", {}, html("th", {}), columns.slice(0, most).map((value) => html("th", {}, value)))),
      html("tbody", {}, rows.slice(0, most).map((value) => html("tr", {}, html("th", {}, value),
        columns.slice(0, most).map((other) => cell(button(JSON.stringify([value, other]))))))))),
    soft("A cell shows its gravest verdict. Choose one to see only its cases below."),
    Math.max(rows.length, columns.length) > most && soft(`Only the first ${most} values of an axis are shown.`));
}
