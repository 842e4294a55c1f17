const relativeUpdate = (tensor) => (tensor.weight_rms > 0 ? tensor.update_rms / tensor.weight_rms : undefined);
const percent = (share) => (typeof share === "number" ? `${figure(100 * share)}%` : "-");

function checkpointPanels(tensors) {
  const dotsOf = (title, colour, valueOf) => {
    const shown = tensors.map((tensor, index) => [index + 1, valueOf(tensor), tensor.name]).filter(([, value]) => Number.isFinite(value));
    return shown.some(([, value]) => value !== 0) &&
      { title, colour, points: shown.map((one) => one.slice(0, 2)), dots: shown.map(([, value, name]) => `${name}: ${figure(value)}`) };
  };
  const panel = (title, remark, all, options) => {
    const series = all.filter(Boolean);
    return series.length > 0 && html("figure", {},
      html("figcaption", {}, html("b", {}, title), " ", html("span", { class: "soft" }, remark)),
      chart({ series, steps: [1, tensors.length], xTitle: "tensor, in the optimizer's order", yTitle: title, isLog: spansDecades(series), ...options }),
      all.length > 1 && legend(series));
  };
  const heads = ["tensor", "shape", "formats", ...["update / lr", "update / weight", "ratio / limit", "stalled", "underflowed"].map((text) => ({ figure: text }))];
  const share = (tensor) => (tensor.ratio_limit > 0 ? tensor.ratio / tensor.ratio_limit : undefined);
  return [
    html("div", { class: "panels" },
      panel("Update size", "RMS, in units of the lr", [dotsOf("update size", "var(--s0)", (tensor) => tensor.direction_rms)], {}),
      panel("Update over weight", "RMS of each, at the saved lr or, if that is 0, the peak", [dotsOf("update over weight", "var(--s6)", relativeUpdate)], {}),
      panel("Largest |m|/\u221av", "as a share of what the betas allow", [dotsOf("share of the limit", "var(--s4)", share)], { limit: 1 }),
      panel("Second moments that are too narrow", "share of each tensor's", [
        dotsOf("cannot decay", "var(--s1)", (tensor) => tensor.stalled),
        dotsOf("underflowed", "var(--s3)", (tensor) => tensor.underflowed)], { isLog: false })),
    html("div", { class: "scroll" }, pagedTable(heads, tensors, 10, (tensor) => [
      html("td", { class: "name" }, tensor.name), cell([tensor.shape].flat().join("x")),
      cell(distinct(Object.values(tensor.formats ?? {})).join(", ")),
      ...[tensor.direction_rms, relativeUpdate(tensor), share(tensor)].map((value) => figureCell(figure(value))),
      figureCell(percent(tensor.stalled)), figureCell(percent(tensor.underflowed))])),
  ];
}

function checkpointCard(cases) {
  const saved = cases.filter((test) => test.saved_tensors).sort(byStatus);
  if (!saved.length) return null;
  const holder = html("div", {});
  const show = (index) => holder.replaceChildren(...saved[index].warnings.map(soft), ...checkpointPanels(saved[index].saved_tensors));
  show(0);
  return card("checkpoint", "The checkpoint's tensors",
    saved.length > 1 ? html("div", { class: "controls" }, chooser("Case", saved.map((test) => test.id), 0, show)) : soft(saved[0].id),
    holder);
}
