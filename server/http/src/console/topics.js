// The list of topics with their rates, and the page that shows where one topic's records are
// stored.

import { path } from "./api.js";
import { legend, timeline } from "./charts.js";
import { badge, figures, h, link, pagedTable, section, show, table } from "./dom.js";
import { READER_COLUMNS } from "./readers.js";
import { retentionEditor } from "./retention.js";
import { duration, number, size } from "./units.js";

/** A rate is computed over at most this many samples. */
const RATE_SAMPLES_MAX = 6;

const sum = (partitions, figure) => partitions.reduce((total, partition) => total + (figure(partition) ?? 0), 0);
const recordCount = (partitions) =>
  sum(partitions, (partition) => (partition.high_watermark ?? 0) - (partition.log_start ?? 0));

function health(partitions) {
  if (partitions.some((partition) => partition.leader === null)) return badge("fault", "leaderless");
  return partitions.some((partition) => partition.in_sync.length < partition.replicas.length)
    ? badge("warning", "short of a replica")
    : badge("ok");
}

/**
 * Returns a function that takes the latest list of topics, and returns the list with each topic's
 * rate added.
 */
function rateMeter() {
  const samples = [];
  const end = ({ partitions }) =>
    partitions.every((partition) => Number.isInteger(partition.high_watermark))
      ? sum(partitions, (partition) => partition.high_watermark)
      : NaN;
  return (all) => {
    samples.push({ at: performance.now(), ends: new Map(all.map((topic) => [topic.id, end(topic)])) });
    samples.splice(0, samples.length - RATE_SAMPLES_MAX);
    const [first, last] = [samples[0], samples.at(-1)];
    return all.map((topic) => {
      const rate = (1000 * (last.ends.get(topic.id) - first.ends.get(topic.id))) / (last.at - first.at);
      return { ...topic, rate: Number.isFinite(rate) ? rate : null };
    });
  };
}

export function topics(page) {
  const list = pagedTable("Find a topic", {
    Topic: (row) => link(path`topic?name=${row.name}`, row.name),
    Partitions: (row) => row.partitions.length,
    Records: (row) => number(recordCount(row.partitions)),
    "Records a second": (row) => number(row.rate),
    Health: (row) => health(row.partitions),
  });
  const meter = rateMeter();
  page.poll(async () => list.update(meter(await page.get("topics")).sort((a, b) => a.name.localeCompare(b.name))));
  return [h("h1", {}, "Topics"), h("section", {}, list.element)];
}

function limits(retention) {
  if (!retention) return "–";
  const set = [
    retention.ms !== null && duration(retention.ms),
    retention.bytes !== null && `${size(retention.bytes)} a partition`,
  ];
  return set.filter(Boolean).join(" or ") || "for ever";
}

export function topic(page, name) {
  const [totals, readers, meter] = [h("section", {}), h("div", {}), rateMeter()];
  let latest = { readers: [] };
  const marks = ({ partition }) =>
    latest.readers.flatMap(({ name, partitions }) =>
      partitions.filter((lag) => lag.partition === partition).map((lag) => ({ ...lag, name })),
    );
  const list = pagedTable(false, {
    Partition: (row) => row.partition,
    Leader: (row) => row.leader ?? badge("fault", "none"),
    Offsets: (row) => (row.high_watermark === undefined ? "–" : timeline(row, marks(row))),
    "On disk": (row) => size(row.local_bytes),
    "In the bucket": (row) => [size(row.remote_bytes), row.last_error && h("div", { class: "fault" }, row.last_error)],
  });
  page.poll(async () => {
    [latest] = meter([await page.get(path`topics/${name}`)]);
    const bytes = (field) => size(sum(latest.partitions, (partition) => partition[field]));
    const shown = figures({
      Records: number(recordCount(latest.partitions)),
      "Records a second": number(latest.rate),
      "On disk": bytes("local_bytes"),
      "In the bucket": bytes("remote_bytes"),
      "To upload": bytes("pending_bytes"),
      Retention: limits(latest.retention),
      Health: health(latest.partitions),
    });
    show(totals, shown);
    list.update(latest.partitions);
    show(readers, table(READER_COLUMNS, latest.readers));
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
