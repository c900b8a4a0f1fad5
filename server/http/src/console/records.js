// The record browser. It commits no offsets.

import { path } from "./api.js";
import { button, field, form, h, link, show, table } from "./dom.js";
import { parseDuration, time } from "./units.js";

const PAGE_RECORDS = 50;
const TAIL_RECORDS_MAX = 200;
const TAIL_PAUSE_MS = 250;
const SHOWN_CHARS_MAX = 20_000;

function text(holder, name) {
  const encoded = holder[`${name}_base64`];
  const whole = encoded === undefined ? (holder[name] ?? "(null)") : `(base64) ${encoded}`;
  return whole.length > SHOWN_CHARS_MAX ? `${whole.slice(0, SHOWN_CHARS_MAX)}… (cut short)` : whole;
}

export const RECORD_COLUMNS = {
  Offset: (record) => record.offset,
  Time: (record) => h("small", {}, time(record.timestamp)),
  Key: (record) => h("pre", {}, text(record, "key")),
  Value: (record) => h("pre", {}, text(record, "value")),
};

const HEADERS_COLUMN = {
  Headers: (record) =>
    h("pre", {}, record.headers.map((header) => `${text(header, "key")}: ${text(header, "value")}`).join("\n")),
};

/** Converts the typed text to a `from` parameter. A time with no zone is in the browser's zone. */
function parsePosition(typed) {
  if (/^(\d+|earliest|latest|)$/.test(typed)) return typed || "earliest";
  const day = /^\d{4}-\d\d-\d\d$/.test(typed) ? `${typed}T00:00` : typed;
  const at = typed.endsWith("ago")
    ? new Date(Date.now() - parseDuration(typed.slice(0, -3)))
    : new Date(/^\d{4}-/.test(day) ? day : NaN);
  if (!at.toJSON()) throw new Error("Give an offset, a time such as 2026-03-01 09:30, or an age such as 2h ago.");
  return at.toJSON();
}

export function records(page, topic) {
  const partition = h("input", { type: "number", min: 0, value: 0, required: "" });
  const from = h("input", { placeholder: "earliest, 2h ago, a time or an offset", size: 34 });
  const [status, body] = [h("p", { role: "status", class: "quiet" }), h("div", {})];
  // Each read has a number, and starting a new read discards the results of the previous read.
  let [latestRead, next] = [0, "earliest"];
  const start = (work) => {
    const [thisRead, index] = [++latestRead, partition.value];
    const read = (at, wait) =>
      page.get(path`topics/${topic}/partitions/${index}/records?from=${at}&limit=${PAGE_RECORDS}&wait_ms=${wait}`);
    page.attempt(
      () => work(read, () => thisRead === latestRead),
      (message) => thisRead === latestRead && show(status, h("span", { class: "fault" }, message)),
    );
  };
  const present = (rows, message) => {
    show(status, message);
    show(body, table({ ...RECORD_COLUMNS, ...HEADERS_COLUMN }, rows, "There are no records here."));
  };
  const browse = (getPosition) =>
    start(async (read, isCurrent) => {
      const answer = await read(getPosition(), 0);
      if (!isCurrent()) return;
      next = answer.next;
      present(answer.records, "Oldest first.");
    });
  const tail = () =>
    start(async (read, isCurrent) => {
      let [answer, rows] = [await read("latest", 0), []];
      while (isCurrent()) {
        next = answer.next;
        rows = [...answer.records.reverse(), ...rows].slice(0, TAIL_RECORDS_MAX);
        present(rows, "Following, newest first. Of a fast partition, only some records are shown.");
        await new Promise((resolve) => setTimeout(resolve, TAIL_PAUSE_MS));
        const end = answer.records.length === PAGE_RECORDS ? (await read("latest", 0)).next : next;
        answer = await read(Math.max(next, end - PAGE_RECORDS), 2000);
      }
    });
  partition.onchange = () => partition.checkValidity() && browse(() => parsePosition(from.value.trim()));
  const controls = form(
    () => browse(() => parsePosition(from.value.trim())),
    field("Partition", partition),
    field("From", from),
    h("button", { type: "submit" }, "Show"),
    button("Next", () => browse(() => next)),
    button("Tail", tail),
    button("Stop", () => start(async () => show(status, "Stopped."))),
  );
  browse(() => next);
  return [
    h("h1", {}, `Records of ${topic}`),
    link(path`topic?name=${topic}`, "Back to the topic"),
    h("section", {}, controls, status, body),
  ];
}
