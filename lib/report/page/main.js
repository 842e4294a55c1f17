const suites = distinct(report.cases.map((test) => test.suite));
const cards = html("div", { class: "cards" });
let view = { suite: 0, words: [], cell: null };

function change(part) {
  view = { ...view, ...part };
  const found = report.cases.filter((test) => (view.suite === 0 || test.suite === suites[view.suite - 1]) &&
    view.words.every((word) => [test.id, test.status, ...test.axes.map((value, axis) => `${report.axes[axis]}=${value}`)]
      .some((text) => text.toLowerCase().includes(word))));
  const cases = view.cell?.cases ?? found;
  const label = labeller(cases);
  const sections = found.length === 0 ? [wide(card("cases", "No case matches"))] : [
    wide(matrixCard(found, view, change)), wide(failuresCard(cases)), driftCard(cases), costCard(cases, label),
    lossCard(cases), tensorsCard(cases, label), wide(speedCard(cases)), wide(casesCard(cases, label))];
  cards.replaceChildren(...sections.filter(Boolean));
}

const search = html("input", {
  type: "search", placeholder: "Filter, as exp_avg_dtype=fp8", "aria-label": "Filter", size: 28,
  oninput: () => change({ words: search.value.toLowerCase().split(/\s+/), cell: null }),
});
fill(document.querySelector("main"), {}, [heading(), comparisonCard(), html("div", { class: "controls" },
  suites.length > 1 && chooser("Suite", ["all", ...suites], 0, (suite) => change({ suite, cell: null })), search), cards]);
change({});
