const CHART = { height: 250, left: 52, right: 14, top: 8, bottom: 38 };

// Gives ticks, and a value's place from 0 to 1. A logarithmic one puts zero on its lowest tick.
function scaleOf(values, isLog) {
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
  const rough = (high - low || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const stride = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / stride);
  const count = Math.max(1, Math.ceil(high / stride) - first);
  const ticks = Array.from({ length: count + 1 }, (_, index) => (first + index) * stride);
  return { ticks, place: (value) => (value - ticks[0]) / (count * stride) };
}

// A series has points as [x, y], a colour and a title; and `dots` or `dashes` if it is no plain line.
function chart({ series, xTitle, yTitle, isLog, limit }) {
  const isFinitePoint = (point) => point.every(Number.isFinite);
  const points = series.flatMap((one) => one.points);
  const finite = points.filter(isFinitePoint);
  if (!finite.length) return soft("No value is finite.");
  const hasLimit = Number.isFinite(limit);
  const across = scaleOf(finite.map((point) => point[0]), false);
  const up = scaleOf([...finite.map((point) => point[1]), ...(hasLimit ? [limit] : [])], isLog);
  const { height, left, right, top, bottom } = CHART;
  const width = innerWidth < 560 ? 340 : 540;
  const x = (value) => left + across.place(value) * (width - left - right);
  const y = (value) => height - bottom - up.place(value) * (height - top - bottom);
  const level = (value, kind) => drawn("line", { class: kind, x1: left, x2: width - right, y1: y(value), y2: y(value) });
  const marks = series.map(({ points: own, colour, title, dots, dashes }) => {
    const kept = own.filter(isFinitePoint);
    const name = drawn("title", {}, title);
    if (dots || kept.length === 1) {
      return drawn("g", { fill: colour, "fill-opacity": 0.75 }, name,
        kept.map(([a, b]) => drawn("circle", { cx: x(a), cy: y(b), r: 4.5 })));
    }
    return drawn("polyline", {
      points: kept.map(([a, b]) => `${x(a).toFixed(1)},${y(b).toFixed(1)}`).join(" "),
      fill: "none", stroke: colour, "stroke-width": dashes ? 1.2 : 2, "stroke-dasharray": dashes ? "3 3" : "none",
    }, name);
  });
  return [
    drawn("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} against ${xTitle}` },
      up.ticks.map((tick) => [level(tick, "grid"),
        drawn("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, figure(tick))]),
      across.ticks.map((tick) => drawn("text", { x: x(tick), y: height - bottom + 16, "text-anchor": "middle" }, figure(tick))),
      drawn("text", { x: (left + width) / 2, y: height - 3, "text-anchor": "middle" }, xTitle),
      hasLimit && level(limit, "limit"), marks),
    finite.length < points.length && soft(`${points.length - finite.length} values are not finite, and are not drawn.`),
  ];
}

const legend = (series) => html("ul", { class: "legend" }, series.map(({ colour, title }) =>
  html("li", {}, html("span", { class: "swatch", style: `background:${colour}` }), title)));
