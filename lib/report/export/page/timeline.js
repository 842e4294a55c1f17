const pointsOf = ({ steps, values }) => steps.map((step, index) => [step, values[index]]);

function timelinePanels({ timeline, failed_steps: failures }) {
  const { first_step: first, last_step: last, span, lr, loss_scale: scale, grad_norm: norm, skips, restarts } = timeline;
  const events = [
    ...restarts.map((step) => ({ at: step, kind: "restart", title: `a restart before step ${step}` })),
    ...failures.map(([check, step]) => ({ at: Math.max(step, first), kind: "failure", title: `${check} fails at step ${step}` })),
  ];
  const panel = (title, remark, series, options) => html("figure", {},
    html("figcaption", {}, html("b", {}, title), " ", html("span", { class: "soft" }, remark)),
    chart({ series, events, steps: [first, last], xTitle: "step", yTitle: title, ...options }),
    series.length > 1 && legend(series));
  const plain = (curve, title, colour) => [{ points: pointsOf(curve), colour, title }];
  const lrs = lr.map((curve, index) => ({
    points: pointsOf(curve), colour: `var(--s${index % MOST_CURVES})`,
    title: `group${curve.groups.length > 1 ? "s" : ""} ${curve.groups.join(", ")}`,
  }));
  const norms = norm && plain(norm, "gradient norm", "var(--s6)").map((one) => ({ ...one, beads: true }));
  const skipped = skips.reduce((sum, { count }) => sum + count, 0);
  const bars = skips.map(({ first_step: from, last_step: to, count }) =>
    [from, count, from === to ? `step ${from}` : `${count} of steps ${from} to ${to}`]);
  const absent = [!scale && "The loss is not scaled.", !norm && "No recorded step has a norm.", !skipped && "No step was skipped."];
  const marked = failures.map(([check, step]) => `\u201c${check}\u201d first fails at step ${step}`).join(", ");
  return [
    html("ul", { class: "legend marks" },
      restarts.length > 0 && html("li", {}, html("span", { class: "mark restart" }), "restart"),
      marked && html("li", {}, html("span", { class: "mark failure" }), marked)),
    html("div", { class: "panels" },
      lrs.length > 0 && panel("Learning rate", "", lrs, {}),
      norms && panel("Gradient norm", "before clipping, at the recorded steps", norms, { isLog: spansDecades(norms) }),
      scale && panel("Loss scale", "", plain(scale, "loss scale", "var(--s4)"), { isLog: true }),
      skipped > 0 && panel("Skipped steps", `${skipped} in all${span > 1 ? `; a bar counts ${span} steps` : ""}`,
        [{ points: bars.map((bar) => bar.slice(0, 2)), bars: bars.map((bar) => bar[2]), colour: "var(--s5)", title: "skipped steps" }],
        { isCount: true })),
    soft(absent.filter(Boolean).join(" ")),
  ];
}

function timelineCard(cases) {
  const jobs = cases.filter((test) => test.timeline).sort(byStatus);
  if (!jobs.length) return null;
  const holder = html("div", {});
  const show = (index) => holder.replaceChildren(...timelinePanels(jobs[index]));
  show(0);
  return card("timeline", "The job over its steps",
    jobs.length > 1 ? html("div", { class: "controls" }, chooser("Case", jobs.map((test) => test.id), 0, show)) : soft(jobs[0].id),
    holder);
}
