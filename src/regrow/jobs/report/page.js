// Draws the charts. A point is [step, seconds, value], then the low and high edge of its band if it has one.
// Names are only ever set as text.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const controls = document.getElementById("controls");
const MARGIN = { left: 52, right: 8, top: 12, bottom: 24 };
const MOST_DOTS = 16;
const MOST_TIP_LINES = 10;

function add(parent, tag, attributes = {}, text = "") {
  const isSvg = tag === "svg" || parent instanceof SVGElement;
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function format(value, notation = "standard") {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(4)).toExponential();
  if (size >= 1e4 && notation === "standard") return Math.round(value).toLocaleString("en");
  return value.toLocaleString("en", { notation, maximumSignificantDigits: 5 });
}

function linearTicks(low, high, count) {
  const rough = (high - low) / count;
  const gap = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((gap) => gap >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function logTicks(low, high, count) {
  if (high / low < 10) return linearTicks(low, high, count);
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const multiples = high / low < 300 ? [1, 2, 5] : [1];
  const ticks = [];
  for (let power = first; power <= last; power += Math.ceil((last - first) / count)) {
    ticks.push(...multiples.map((n) => n * 10 ** power));
  }
  return ticks.filter((tick) => low <= tick && tick <= high);
}

// Maps the range of `values` onto the pixels from `start` to `end`.
function axis(values, start, end, isLog, count) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (high - low <= 1e-6 * Math.abs(high)) {
    const room = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - room, high + room];
  }
  const warp = isLog ? Math.log : (value) => value;
  return {
    at: (value) => start + ((end - start) * (warp(Math.max(value, low)) - warp(low))) / (warp(high) - warp(low)),
    ticks: (isLog ? logTicks : linearTicks)(low, high, count),
  };
}

function curvesOf(chart, view) {
  return chart.groups.flatMap((group, index) => {
    if (data.groups.length > 1 && !view.getAll("shown").includes(String(index))) return [];
    const named = group.mean && view.get("seeds") === "mean" ? [[data.groups[index], group.mean]] : Object.entries(group.runs);
    return named.map(([name, points]) => ({ name, points, look: `c${index % 10} d${Math.floor(index / 10) % 3}` }));
  });
}

// The stretches between the points that cannot be drawn, such as a loss that was not finite.
function stretches(points, canDraw) {
  const found = [[]];
  for (const point of points) canDraw(point) ? found.at(-1).push(point) : found.push([]);
  return found.filter((stretch) => stretch.length);
}

function drawStretch(parent, points, xOf, y, withDots) {
  const trace = (column) => points.map((point) => `${xOf(point).toFixed(1)} ${y.at(point[column] ?? point[2]).toFixed(1)}`);
  const kind = points.length > 1 ? "band" : "bar";
  if (points.some((point) => point.length > 3)) add(parent, "path", { class: kind, d: `M${[...trace(3), ...trace(4).reverse()].join("L")}` });
  add(parent, "path", { class: "line", d: `M${trace(2).join("L")}` });
  if (withDots || points.length === 1) for (const point of points) add(parent, "circle", { cx: xOf(point), cy: y.at(point[2]), r: 2.75 });
}

function draw(figure, chart, view) {
  figure.replaceChildren();
  add(add(figure, "h3", {}, chart.title), "small", {}, chart.unit && ` ${chart.unit}`);
  const svg = add(figure, "svg", { role: "img", "aria-label": `${chart.title} against ${view.get("axis")}` });
  const { width, height } = svg.getBoundingClientRect();
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  if (right <= MARGIN.left) return;
  const column = view.get("axis") === "steps" ? 0 : 1;
  const isLog = view.get("scale") === "log";
  const fits = (value) => value !== null && (!isLog || value > 0);
  const canDraw = (point) => point[column] !== null && fits(point[2]);

  const curves = curvesOf(chart, view);
  const all = curves.flatMap((curve) => curve.points);
  if (!all.some(canDraw)) return add(svg, "text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "Nothing to draw");
  const x = axis([0, ...all.map((point) => point[column] ?? 0)], MARGIN.left, right, false, width / 70);
  const values = all.filter(canDraw).flatMap((point) => point.slice(2).filter(fits));
  const y = axis(chart.from_zero && !isLog ? [0, ...values] : values, bottom, MARGIN.top, isLog, 7);
  const xOf = (point) => x.at(point[column]);

  for (const tick of y.ticks) {
    add(svg, "line", { x1: MARGIN.left, x2: right, y1: y.at(tick), y2: y.at(tick) });
    add(svg, "text", { x: MARGIN.left - 8, y: y.at(tick) + 4, "text-anchor": "end" }, format(tick, "compact"));
  }
  for (const tick of x.ticks) {
    add(svg, "text", { x: x.at(tick), y: height - 4, "text-anchor": "middle" }, format(tick, "compact") + (column ? " s" : ""));
  }
  for (const curve of curves) {
    const group = add(svg, "g", { class: `curve ${curve.look}` });
    for (const stretch of stretches(curve.points, canDraw)) drawStretch(group, stretch, xOf, y, curve.points.length <= MOST_DOTS);
  }
  followPointer(figure, svg, curves, xOf, bottom);
}

function followPointer(figure, svg, curves, xOf, bottom) {
  const cursor = add(svg, "line", { class: "cursor", y1: MARGIN.top, y2: bottom, hidden: "" });
  const tip = add(figure, "div", { class: "tip", hidden: "" });
  const show = (shown) => [cursor, tip].forEach((element) => element.toggleAttribute("hidden", !shown));
  svg.onpointerleave = () => show(false);
  svg.onpointermove = svg.onpointerdown = (event) => {
    const { left, width } = svg.getBoundingClientRect();
    const at = Math.max(event.clientX - left, MARGIN.left);
    const nearer = (a, b) => (Math.abs(xOf(a) - at) <= Math.abs(xOf(b) - at) ? a : b);
    const readings = curves.map((curve) => [curve, curve.points.reduce(nearer)]).sort((a, b) => b[1][2] - a[1][2]);
    tip.replaceChildren();
    for (const [curve, [step, seconds, value]] of readings.slice(0, MOST_TIP_LINES)) {
      const line = add(tip, "div");
      add(line, "i", { class: `swatch ${curve.look}` });
      add(line, "span", {}, curve.name);
      add(line, "b", {}, value === null ? "not finite" : format(value));
      add(line, "small", {}, `step ${format(step)}${seconds === null ? "" : `, ${format(Number(seconds.toPrecision(3)))} s`}`);
    }
    if (readings.length > MOST_TIP_LINES) add(tip, "small", {}, `and ${readings.length - MOST_TIP_LINES} more`);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, at);
    Object.assign(tip.style, at > width / 2 ? { left: "14px", right: "" } : { left: "", right: "14px" });
    show(true);
  };
}

if (controls) {
  const holder = document.getElementById("charts");
  const figures = data.charts.map((chart) => add(holder, "figure", { class: "card chart", "data-key": chart.key }));
  const drawAll = () => figures.forEach((figure, index) => draw(figure, data.charts[index], new FormData(controls)));
  controls.onchange = drawAll;
  drawAll();
  new ResizeObserver(drawAll).observe(holder);
}

document.getElementById("run")?.addEventListener("change", (event) => {
  document.querySelectorAll(".run").forEach((run, index) => (run.hidden = index !== event.target.selectedIndex));
});
