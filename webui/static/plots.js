// Draws Fleet's plots as SVG. A history is a list of points {time, model, load, latency}, oldest first.
import { h } from "./dom.js";

const COLOURS = ["#14b8a6", "#f59e0b", "#8b5cf6", "#ef4444", "#3b82f6", "#84cc16", "#ec4899", "#a8a29e"];
const MARGIN_SECONDS = 5;
const MOST_STEPS = 4;

const modelsOf = (history) => [...new Set(history.map((point) => point.model))].sort();
const colourAt = (at) => COLOURS[at % COLOURS.length];
const timeText = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const numberText = (number) => String(Number(number.toPrecision(3)));

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Return round values from 0 to above the highest, at least `leastStep` apart. */
function ticksUpTo(highest, leastStep) {
  const rough = Math.max(highest / MOST_STEPS, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.floor(highest / step) + 2 }, (_, at) => at * step);
}

const highestOf = (points, column) => points.reduce((most, point) => Math.max(most, point[column]), 0);

/** Return the plot of one column, with a line or with dots for each model. */
export function plot(history, column, { title, unit, hasLines }) {
  const points = history.filter((point) => point[column] !== null);
  const now = Date.now() / 1000;
  const start = (history[0]?.time ?? now) - MARGIN_SECONDS;
  const end = (history.at(-1)?.time ?? now) + MARGIN_SECONDS;
  const ticks = ticksUpTo(highestOf(points, column), hasLines ? 1 : 0.001);
  const top = ticks.at(-1);
  const x = (point) => (100 * (point.time - start)) / (end - start);
  const y = (value) => 100 - (100 * value) / top;

  const marks = modelsOf(history).flatMap((model, at) => {
    const own = points.filter((point) => point.model === model);
    if (!own.length) return [];
    // A stroke without length is drawn as a dot.
    const places = own.map((point) => `${x(point).toFixed(2)} ${y(point[column]).toFixed(2)}h0`);
    return svg("path", {
      d: `M${places.join(hasLines ? "L" : "M")}`,
      stroke: colourAt(at),
      "stroke-width": hasLines ? 2 : 6,
      "aria-label": `Highest: ${numberText(highestOf(own, column))}; model: ${model}`,
    });
  });
  const grid = svg("path", { class: "grid", d: ticks.map((tick) => `M0 ${y(tick)}H100`).join("") });
  const frame = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
  const area = h("div.area", {}, svg("svg", frame, grid, svg("g", { class: "role-mark" }, ...marks)));
  area.onpointermove = ({ clientX, clientY }) => {
    const { left, top: above, width, height } = area.getBoundingClientRect();
    const distance = (point) =>
      Math.hypot(left + (width * x(point)) / 100 - clientX, above + (height * y(point[column])) / 100 - clientY);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
    if (nearest) area.title = `${nearest.model}: ${numberText(nearest[column])} at ${timeText(nearest.time)}`;
  };

  const values = ticks.map((tick) => h("span", {}, numberText(tick)));
  // Three labels have room at any width.
  const times = [start, (start + end) / 2, end].map((time) => h("span", {}, timeText(time)));
  return h(
    "figure.plot",
    { id: column },
    h("figcaption", {}, title, h("span.remark", {}, unit)),
    h("div.values.remark", { ariaLabel: `Y-axis from 0 to ${numberText(top)}` }, values),
    area,
    h("div.times.remark", {}, times),
  );
}

export function legend(history) {
  const entry = (model, at) => h("span", {}, h("span", { style: `color: ${colourAt(at)}` }, "● "), model);
  return h("div.legend", {}, modelsOf(history).map(entry));
}
