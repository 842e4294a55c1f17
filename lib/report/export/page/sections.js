const report = JSON.parse(document.getElementById("report").textContent);
const GRAVEST_FIRST = ["fail", "error", "xfail", "skip", "pass"];
const MOST_CURVES = 8;

const badness = (value) => (typeof value === "number" ? value : Infinity);
const byStatus = (a, b) => GRAVEST_FIRST.indexOf(a.status) - GRAVEST_FIRST.indexOf(b.status);
const distinct = (values) => [...new Set(values)];
const valuesOf = (cases, axis) => distinct(cases.map((test) => test.axes[axis]));
const varyingIn = (cases) => [...report.axes.keys()].filter((axis) => valuesOf(cases, axis).length > 1);

function counts(cases) {
  return GRAVEST_FIRST.map((status) => [cases.filter((test) => test.status === status).length, status])
    .filter(([count]) => count > 0).map((pair) => pair.join(" ")).join(", ");
}

// For each axis that varies among them: the value that most have, if one does.
function usualValues(cases) {
  return varyingIn(cases).map((axis) => {
    const uses = new Map();
    for (const test of cases) uses.set(test.axes[axis], (uses.get(test.axes[axis]) ?? 0) + 1);
    return [axis, [...uses].find(([, count]) => 2 * count > cases.length)?.[0]];
  });
}

const suites = distinct(report.cases.map((test) => test.suite));
const usualBySuite = new Map(suites.map((suite) =>
  [suite, usualValues(report.cases.filter((test) => test.suite === suite))]));

// Names a case by where it departs from what is usual in its suite.
function label(test) {
  // A trace's axes are facts about it, and its folder is what its user knows it by.
  if (test.suite === "check") return test.id;
  const words = usualBySuite.get(test.suite).filter(([axis, value]) => test.axes[axis] !== value)
    .map(([axis]) => `${report.axes[axis]}=${test.axes[axis]}`).join(" ")
    .replace(/exp_avg_dtype=(\w+) exp_avg_sq_dtype=\1\b/, "moment_dtype=$1");
  return words ? (suites.length > 1 ? `${test.suite}: ` : "") + words : test.id;
}

function heading() {
  const [tone, word] = { 0: ["pass", "PASS"], 1: ["fail", "FAIL"] }[report.exit_status] ?? ["xfail", "NO VERDICT"];
  const { optbench, time } = report.environment ?? {};
  const warned = report.cases.filter((test) => test.warnings.length).length;
  document.title = `optbench: ${word}`;
  return html("header", { class: tone },
    html("h1", {}, word),
    html("p", {}, counts(report.cases) || "No case ran", warned > 0 && `; ${warned} with warnings`,
      report.shard && `; shard ${report.shard.index} of ${report.shard.count}`),
    report.incomplete && html("p", {}, html("b", {}, "Incomplete: "), report.incomplete),
    soft([`optbench ${optbench ?? ""}`, time, ...distinct(report.cases.map((test) => test.tested)).slice(0, 4)]
      .filter(Boolean).join(" \u00b7 ")));
}

function comparisonCard() {
  if (!report.comparison) return null;
  const { baseline, compared, differences } = report.comparison;
  const holder = html("div", {});
  const more = paged(holder, [...differences].reverse(), 5, (found) => html("article", {},
    badge(found.verdict), ` ${found.topic}: ${found.id ?? ""}`, html("p", {}, found.text),
    found.verdict === "regression" && repro(found.repro)));
  return card("comparison", "Against the baseline",
    soft(`${baseline}: ${compared.cases} cases compared${differences.length ? "" : ", with no difference"}`), holder, more);
}

function failuresCard(cases) {
  const failed = cases.filter((test) => test.finished && ["fail", "error"].includes(test.status)).sort(byStatus);
  if (!failed.length) return null;
  const holder = html("div", {});
  const more = paged(holder, failed, 2, (test) => html("article", {},
    badge(test.status), " ", label(test), html("pre", {}, test.details || test.reason), repro(test.repro)));
  return card("failures", `Failures (${failed.length})`, holder, more);
}

function worstCurves(cases, key) {
  const all = cases.filter((test) => test[key]).sort((a, b) => badness(b[key].at(-1)[1]) - badness(a[key].at(-1)[1]) || 0);
  const series = all.slice(0, MOST_CURVES).map((test, index) => ({
    test, points: test[key].map((point) => point.slice(0, 2)), colour: `var(--s${index})`, title: label(test),
  }));
  return [series, all.length > MOST_CURVES ? ` These are the ${MOST_CURVES} highest of ${all.length}.` : ""];
}

function sharedLimit(cases) {
  const limits = distinct(cases.map((test) => test.drift_limit));
  return limits.length === 1 ? limits[0] : undefined;
}

function driftCard(cases) {
  const [series, remark] = worstCurves(cases, "drift");
  return series.length > 0 && card("drift", "Drift over steps",
    soft(`The update error against FP32, in the run that decided; the dashed line is the limit.${remark}`),
    chart({ series, xTitle: "step", yTitle: "update error", isLog: true, limit: sharedLimit(series.map((one) => one.test)) }),
    legend(series));
}

function lossCard(cases) {
  const [series, remark] = worstCurves(cases, "loss");
  const plain = series.map((one) => ({ ...one, dashes: true, points: one.test.loss.map((point) => [point[0], point[2]]) }));
  const isLog = spansDecades(series);
  return series.length > 0 && card("loss", "Loss over steps", soft(`Dotted lines are the unquantised runs.${remark}`),
    chart({ series: [...plain, ...series], xTitle: "step", yTitle: "loss", isLog }), legend(series));
}

// A case can pass its other checks in a run that is too short to judge its formats.
const driftTone = (test) => (test.status === "pass" && test.drift_unjudged ? "skip" : test.status);

function costCard(cases) {
  const known = cases.filter((test) => "update_error" in test && test.state_bytes_per_param).sort(byStatus).reverse();
  const series = known.map((test) => ({
    points: [[test.state_bytes_per_param, test.update_error]], dots: true, colour: `var(--${driftTone(test)})`,
    title: `${label(test)}: ${figure(test.update_error)}`,
  }));
  return series.length > 0 && card("cost", "Update error against bytes",
    soft("Lower and further left is better. Point at a case for its name."),
    chart({ series, xTitle: "bytes of state for each parameter", yTitle: "update error", isLog: true, limit: sharedLimit(known) }),
    legend(distinct(known.map(driftTone)).map((status) => ({ colour: `var(--${status})`, title: status }))));
}

function tensorsCard(cases) {
  const tensors = cases.flatMap((test) => test.tensors.map(([name, error]) => ({ test, name, error })))
    .filter(({ error }) => error !== 0).sort((a, b) => badness(b.error) - badness(a.error) || 0);
  return tensors.length > 0 && card("tensors", "Worst tensors",
    pagedTable(["tensor", "case", { figure: "update error" }], tensors, 6,
      ({ test, name, error }) => [html("td", { class: "name" }, name), cell(label(test)), figureCell(figure(error))]));
}

function speedCard(cases) {
  const timed = cases.filter((test) => test.seconds_per_step);
  if (!timed.length) return null;
  const byId = new Map(report.cases.map((test) => [test.id, test]));
  const bar = (share) => html("div", { class: "track" }, html("div", { style: `width:${Math.min(100, 80 * share)}%` }));
  const against = ({ to, ratio }) => soft(`${figure(ratio)}\u00d7 the speed of ${byId.has(to) ? label(byId.get(to)) : to}`);
  return card("speed", "Speed", soft("Each bar is the share of the memory roofline, which the mark stands for."),
    pagedTable(["case", { figure: "step" }, "roofline"], timed, 30, (test) => [
      cell(label(test), (test.relative_speed ?? []).map(against)), figureCell(duration(test.seconds_per_step)),
      cell(test.roofline_fraction ? [bar(test.roofline_fraction), soft(test.roofline_fraction.toFixed(2))] : "-")]));
}

function casesCard(cases) {
  const holder = html("div", {});
  const more = paged(holder, [...cases].sort(byStatus), 25, (test) => html("article", {}, html("details", {},
    html("summary", {}, badge(test.status), " ", label(test),
      test.warnings.length > 0 && html("span", { class: "soft" }, ` \u00b7 warnings: ${test.warnings.length}`)),
    soft(test.id), html("p", {}, test.reason), test.drift_run && html("p", {}, `Drift is from ${test.drift_run}.`),
    test.warnings.map((text) => html("p", {}, `Warning: ${text}`)), repro(test.repro))));
  return card("cases", `Cases (${cases.length})`, holder, more);
}
