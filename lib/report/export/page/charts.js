const CHART = { height: 250, left: 52, right: 26, top: 8, bottom: 38 };

// The distance between ticks, of 1, 2 or 5 times a power of ten, that gives at most six of them.
function strideFor(range) {
  const rough = (range || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  return unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
}

// An axis that runs from a job's first step to its last, with a little room at each end.
function stepScale([first, last]) {
  const stride = Math.max(1, strideFor(last - first));
  const room = (last - first) / 60 || 1;
  const ticks = [];
  for (let tick = Math.ceil((first - room / 2) / stride) * stride; tick <= last; tick += stride) ticks.push(Math.abs(tick));
  return { ticks, place: (value) => (value - first + room) / (last - first + 2 * room) };
}

// A logarithmic axis shows a dip as well as a spike, but has no place for a negative value.
function spansDecades(series) {
  const values = series.flatMap((one) => one.points.map((point) => point[1])).filter(Number.isFinite);
  return Math.min(...values) > 0 && Math.max(...values) > 100 * Math.min(...values);
}

// Gives ticks, and a value's place from 0 to 1. A logarithmic one puts zero on its lowest tick.
// With `isCount`, the ticks are whole numbers.
function scaleOf(values, isLog, isCount) {
  const usable = values.filter((value) => !isLog || value > 0);
  let low = usable.reduce((a, b) => Math.min(a, b), Infinity);
  let high = usable.reduce((a, b) => Math.max(a, b), -Infinity);
  if (isLog) {
    const hasZero = usable.length < values.length;
    [low, high] = usable.length ? [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))] : [0, 0];
    if (hasZero || low === high) low -= 1;
    const stride = Math.ceil((high - low) / 6);
    const ticks = [];
    for (let power = low; power <= high; power += stride) {
      ticks.push(power === low && hasZero ? 0 : Number(`1e${power}`));
    }
    return { ticks, place: (value) => (value > 0 ? (Math.log10(value) - low) / (high - low) : 0) };
  }
  low = Math.min(low, 0);
  const stride = Math.max(strideFor(high - low), isCount ? 1 : 0);
  const first = Math.floor(low / stride);
  const count = Math.max(1, Math.ceil(high / stride) - first);
  const ticks = Array.from({ length: count + 1 }, (_, index) => (first + index) * stride);
  return { ticks, place: (value) => (value - ticks[0]) / (count * stride) };
}

// A series has points as [x, y], a colour and a title; and, if it is no plain line, `dots` (true, or a title for each), `dashes`,
// `beads` (a line with a small dot at each point) or `bars` (a title for each). `steps` are the ends of
// the x axis, and each of `events` is a vertical line: `at` an x, with a `kind` and a `title`.
function chart({ series, xTitle, yTitle, isLog, isCount, limit, steps, events = [] }) {
  const isFinitePoint = (point) => point.every(Number.isFinite);
  const points = series.flatMap((one) => one.points);
  const finite = points.filter(isFinitePoint);
  if (!finite.length) return soft("No value is finite.");
  const hasLimit = Number.isFinite(limit);
  const across = steps ? stepScale(steps) : scaleOf(finite.map((point) => point[0]), false);
  const up = scaleOf([...finite.map((point) => point[1]), ...(hasLimit ? [limit] : [])], isLog, isCount);
  const { height, left, right, top, bottom } = CHART;
  const width = innerWidth < 560 ? 340 : 540;
  const x = (value) => left + across.place(value) * (width - left - right);
  const y = (value) => height - bottom - up.place(value) * (height - top - bottom);
  const level = (value, kind) => drawn("line", { class: kind, x1: left, x2: width - right, y1: y(value), y2: y(value) });
  const marks = series.map(({ points: own, colour, title, dots, dashes, beads, bars }) => {
    const kept = own.filter(isFinitePoint);
    const name = drawn("title", {}, title);
    if (bars) {
      return own.map(([a, b], index) => drawn("rect", { x: x(a) - 1.5, y: Math.min(y(b), y(0) - 3), width: 3, height: Math.max(3, y(0) - y(b)), fill: colour },
        drawn("title", {}, bars[index])));
    }
    if (dots || kept.length === 1) {
      return drawn("g", { fill: colour, "fill-opacity": 0.75 }, name,
        own.map(([a, b], index) => isFinitePoint([a, b]) &&
          drawn("circle", { cx: x(a), cy: y(b), r: own.length > 40 ? 2.5 : 4.5 }, dots?.[index] && drawn("title", {}, dots[index]))));
    }
    return [drawn("polyline", {
      points: kept.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" "),
      fill: "none", stroke: colour, "stroke-linejoin": "round", "stroke-width": dashes || beads ? 1.2 : 2, "stroke-dasharray": dashes ? "3 3" : "none",
    }, name), beads && kept.map(([a, b]) => drawn("circle", { cx: x(a).toFixed(1), cy: y(b).toFixed(1), r: 2, fill: colour },
      drawn("title", {}, `step ${a}: ${figure(b)}`)))];
  });
  const uprights = events.map(({ at, kind, title }) =>
    drawn("line", { class: kind, x1: x(at), x2: x(at), y1: top, y2: height - bottom }, drawn("title", {}, title)));
  return [
    drawn("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} against ${xTitle}` },
      up.ticks.map((tick) => [level(tick, "grid"),
        drawn("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, figure(tick))]),
      across.ticks.map((tick) => drawn("text", { x: x(tick), y: height - bottom + 16, "text-anchor": "middle" },
        steps ? tick.toLocaleString("en") : figure(tick))),
      drawn("text", { x: (left + width) / 2, y: height - 3, "text-anchor": "middle" }, xTitle),
      hasLimit && level(limit, "limit"), uprights, marks),
    finite.length < points.length && soft(`${points.length - finite.length} values are not finite, and are not drawn.`),
  ];
}

const legend = (series) => html("ul", { class: "legend" }, series.map(({ colour, title }) =>
  html("li", {}, html("span", { class: "swatch", style: `background:${colour}` }), title)));
