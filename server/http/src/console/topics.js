// The topics with their rates, and one topic with where its records are.

import { path } from "./api.js";
import { legend, timeline } from "./charts.js";
import { badge, figures, h, link, listing, section, show, table } from "./dom.js";
import { READER } from "./readers.js";
import { retentionEditor } from "./retention.js";
import { number, size, span } from "./units.js";

/** A rate is over this many looks. */
const LOOKS_MAX = 6;

const sum = (partitions, figure) => partitions.reduce((total, it) => total + (figure(it) ?? 0), 0);
const held = (partitions) => sum(partitions, (it) => (it.high_watermark ?? 0) - (it.log_start ?? 0));

function health(partitions) {
  if (partitions.some((it) => it.leader === null)) return badge("fault", "leaderless");
  return partitions.some((it) => it.in_sync.length < it.replicas.length)
    ? badge("warning", "short of a replica")
    : badge("ok");
}

/** Gives a function from the latest list to the same with each topic's rate. */
function rateMeter() {
  const looks = [];
  const end = ({ partitions }) =>
    partitions.every((it) => Number.isInteger(it.high_watermark)) ? sum(partitions, (it) => it.high_watermark) : NaN;
  return (all) => {
    looks.push({ at: performance.now(), ends: new Map(all.map((it) => [it.id, end(it)])) });
    looks.splice(0, looks.length - LOOKS_MAX);
    const [first, last] = [looks[0], looks.at(-1)];
    return all.map((it) => {
      const rate = (1000 * (last.ends.get(it.id) - first.ends.get(it.id))) / (last.at - first.at);
      return { ...it, rate: Number.isFinite(rate) ? rate : null };
    });
  };
}

export function topics(page) {
  const list = listing("Find a topic", {
    Topic: (it) => link(path`topic?name=${it.name}`, it.name),
    Partitions: (it) => it.partitions.length,
    Records: (it) => number(held(it.partitions)),
    "Records a second": (it) => number(it.rate),
    Health: (it) => health(it.partitions),
  });
  const meter = rateMeter();
  page.keepFresh(async () => list.update(meter(await page.get("topics")).sort((a, b) => a.name.localeCompare(b.name))));
  return [h("h1", {}, "Topics"), h("section", {}, list.element)];
}

function limits(retention) {
  if (!retention) return "–";
  const set = [
    retention.ms !== null && span(retention.ms),
    retention.bytes !== null && `${size(retention.bytes)} a partition`,
  ];
  return set.filter(Boolean).join(" or ") || "for ever";
}

export function topic(page, name) {
  const [totals, readers, meter] = [h("section", {}), h("div", {}), rateMeter()];
  let latest = { readers: [] };
  const marks = ({ partition }) =>
    latest.readers.flatMap(({ name, partitions }) =>
      partitions.filter((it) => it.partition === partition).map((it) => ({ ...it, name })),
    );
  const list = listing(false, {
    Partition: (it) => it.partition,
    Leader: (it) => it.leader ?? badge("fault", "none"),
    Offsets: (it) => (it.high_watermark === undefined ? "–" : timeline(it, marks(it))),
    "On disk": (it) => size(it.local_bytes),
    "In the bucket": (it) => [size(it.remote_bytes), it.last_error && h("div", { class: "fault" }, it.last_error)],
  });
  page.keepFresh(async () => {
    [latest] = meter([await page.get(path`topics/${name}`)]);
    const bytes = (field) => size(sum(latest.partitions, (it) => it[field]));
    const shown = figures({
      Records: number(held(latest.partitions)),
      "Records a second": number(latest.rate),
      "On disk": bytes("local_bytes"),
      "In the bucket": bytes("remote_bytes"),
      "To upload": bytes("pending_bytes"),
      Retention: limits(latest.retention),
      Health: health(latest.partitions),
    });
    show(totals, shown);
    list.update(latest.partitions);
    show(readers, table(READER, latest.readers));
  });
  return [
    h("h1", {}, name),
    link(path`records?name=${name}`, "Browse its records"),
    totals,
    section("Partitions", legend(), list.element),
    section("Read by", readers),
    section("Change retention", retentionEditor(page, name)),
  ];
}
