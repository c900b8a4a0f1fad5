// The record browser. It moves no group.

import { path } from "./api.js";
import { button, field, form, h, link, show, table } from "./dom.js";
import { readSpan, time } from "./units.js";

const PAGE_RECORDS = 50;
const TAIL_RECORDS_MAX = 200;
const TAIL_PAUSE_MS = 250;
const SHOWN_CHARS_MAX = 20_000;

function text(holder, name) {
  const encoded = holder[`${name}_base64`];
  const whole = encoded === undefined ? (holder[name] ?? "(null)") : `(base64) ${encoded}`;
  return whole.length > SHOWN_CHARS_MAX ? `${whole.slice(0, SHOWN_CHARS_MAX)}… (cut short)` : whole;
}

export const RECORD = {
  Offset: (it) => it.offset,
  Time: (it) => h("small", {}, time(it.timestamp)),
  Key: (it) => h("pre", {}, text(it, "key")),
  Value: (it) => h("pre", {}, text(it, "value")),
};

const HEADERS = {
  Headers: (it) =>
    h("pre", {}, it.headers.map((header) => `${text(header, "key")}: ${text(header, "value")}`).join("\n")),
};

/** A time with no zone is the browser's. */
function position(typed) {
  if (/^(\d+|earliest|latest|)$/.test(typed)) return typed || "earliest";
  const day = /^\d{4}-\d\d-\d\d$/.test(typed) ? `${typed}T00:00` : typed;
  const at = typed.endsWith("ago")
    ? new Date(Date.now() - readSpan(typed.slice(0, -3)))
    : new Date(/^\d{4}-/.test(day) ? day : NaN);
  if (!at.toJSON()) throw new Error("Give an offset, a time such as 2026-03-01 09:30, or an age such as 2h ago.");
  return at.toJSON();
}

export function records(page, topic) {
  const partition = h("input", { type: "number", min: 0, value: 0, required: "" });
  const from = h("input", { placeholder: "earliest, 2h ago, a time or an offset", size: 34 });
  const [status, body] = [h("p", { role: "status", class: "quiet" }), h("div", {})];
  // Each reading ends the one before.
  let [turn, next] = [0, "earliest"];
  const start = (work) => {
    const [own, index] = [++turn, partition.value];
    const read = (at, wait) =>
      page.get(path`topics/${topic}/partitions/${index}/records?from=${at}&limit=${PAGE_RECORDS}&wait_ms=${wait}`);
    page.attempt(
      () => work(read, () => own === turn),
      (message) => own === turn && show(status, h("span", { class: "fault" }, message)),
    );
  };
  const present = (rows, message) => {
    show(status, message);
    show(body, table({ ...RECORD, ...HEADERS }, rows, "There are no records here."));
  };
  const browse = (place) =>
    start(async (read, isCurrent) => {
      const answer = await read(place(), 0);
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
  partition.onchange = () => partition.checkValidity() && browse(() => position(from.value.trim()));
  const controls = form(
    () => browse(() => position(from.value.trim())),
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
