// Charts of a group's or a queue's lag over time, and of where a partition's offsets are stored.

import { h, svg } from "./dom.js";
import { duration, number } from "./units.js";

const MARKERS_MAX = 12;
/** Labels that are closer than this percentage of the width would overlap. */
const LABEL_GAP = 18;

function lineChart(history, kind) {
  const [[first], [last]] = [history[0], history.at(-1)];
  const peak = Math.max(1, ...history.map(([, records]) => records));
  const points = history.map(
    ([at, records]) => `${(100 * (at - first)) / (last - first)},${100 - (100 * records) / peak}`,
  );
  const label = `From ${number(history[0][1])} to ${number(history.at(-1)[1])} records behind`;
  const frame = { class: kind, viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label };
  return svg("svg", frame, svg("polyline", { points: points.join(" ") }));
}

export const sparkline = (history) => (history.length < 2 ? "–" : lineChart(history, "spark"));

export function lagChart(history) {
  if (history.length < 2) return h("p", { class: "quiet" }, "It has not been watched for long enough.");
  const peak = h("small", {}, `${number(Math.max(...history.map(([, records]) => records)))} records`);
  const ends = [`${duration(history.at(-1)[0] - history[0][0])} ago`, "now"].map((text) => h("small", {}, text));
  return h("div", {}, peak, lineChart(history, "chart"), h("div", { class: "spread" }, ends));
}

export function legend() {
  const keys = {
    bucket: "Only in the bucket",
    disk: "On disk and in the bucket",
    pending: "On disk, not yet uploaded",
  };
  return h(
    "div",
    { class: "row quiet" },
    Object.entries(keys).map(([kind, text]) => h("span", { class: `key ${kind}` }, text)),
  );
}

/** `marks` are the names and positions of the groups and queues that read the partition. */
export function timeline({ log_start: start, local_start, tiered_end, high_watermark: end }, marks) {
  const x = (offset) => (100 * (Math.min(Math.max(offset, start), end) - start)) / Math.max(1, end - start);
  const uploaded = Math.max(tiered_end, local_start);
  const parts = [
    ["", start, start + 1 + end],
    ["bucket", start, local_start],
    ["disk", local_start, uploaded],
    ["pending", uploaded, end],
  ];
  const bars = parts.map(([kind, from, until]) =>
    svg("rect", { class: kind, x: `${x(from)}%`, width: `${kind ? x(until) - x(from) : 100}%`, y: 16, height: 14 }),
  );
  let lastLabelAt = -LABEL_GAP;
  const shown = marks.toSorted((a, b) => a.position - b.position).slice(0, MARKERS_MAX);
  const markers = shown.map(({ name, position }) => {
    const at = x(position);
    const hasRoom = at - lastLabelAt >= LABEL_GAP;
    if (hasRoom) lastLabelAt = at;
    const anchor = ["start", "middle", "end"][(at > 8) + (at > 92)];
    return svg(
      "g",
      {},
      svg("title", {}, `${name} is at ${number(position)}`),
      svg("line", { class: "marker", x1: `${at}%`, x2: `${at}%`, y1: 13, y2: 33 }),
      hasRoom && svg("text", { x: `${at}%`, y: 10, "text-anchor": anchor }, name.slice(0, 20)),
    );
  });
  const descriptions = shown.map(({ name, position }) => `${name} is at ${position}`);
  const label = [`On disk from ${local_start}`, `uploaded up to ${tiered_end}`, ...descriptions].join(", ");
  const drawing = svg("svg", { height: 34, role: "img", "aria-label": label }, bars, markers);
  return h(
    "div",
    { class: "timeline" },
    drawing,
    h("div", { class: "spread quiet" }, h("span", {}, number(start)), h("span", {}, number(end))),
  );
}
