const cards = html("div", { class: "cards" });
let view = { suite: 0, words: [], cell: null };

function change(part) {
  view = { ...view, ...part };
  const found = report.cases.filter((test) => (view.suite === 0 || test.suite === suites[view.suite - 1]) &&
    view.words.every((word) => [test.id, test.status, ...test.axes.map((value, axis) => `${report.axes[axis]}=${value}`)]
      .some((text) => text.toLowerCase().includes(word))));
  const cases = view.cell?.cases ?? found;
  const failures = failuresCard(cases);
  const verdicts = found.length ? matrixCard(found, view, change) : card("matrix", "No case matches");
  const halves = [driftCard(cases), costCard(cases), lossCard(cases), tensorsCard(cases)].filter(Boolean);
  if (halves.length % 2 === 1) wide(halves.at(-1));
  // The heading says all that a matrix could of a lone recorded job or checkpoint.
  const isLoneJob = report.cases.length === 1 && (found[0]?.timeline || found[0]?.saved_tensors);
  const first = isLoneJob ? [wide(failures)] : [failures ? verdicts : wide(verdicts), failures];
  const sections = [...first, wide(timelineCard(cases)), wide(checkpointCard(cases)), ...halves, wide(speedCard(cases)), wide(casesCard(cases))];
  cards.replaceChildren(...sections.filter(Boolean));
}

const search = html("input", {
  type: "search", placeholder: "Filter, as exp_avg_dtype=fp8", "aria-label": "Filter", size: 28,
  oninput: () => change({ words: search.value.toLowerCase().split(/\s+/), cell: null }),
});
fill(document.querySelector("main"), {}, [heading(), comparisonCard(), html("div", { class: "controls" },
  suites.length > 1 && chooser("Suite", ["all", ...suites], 0, (suite) => change({ suite, cell: null })), search), cards]);
change({});
