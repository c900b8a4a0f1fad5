// Groups and queues: how far behind each is, and a queue's dead letters.

import { path } from "./api.js";
import { lagChart, sparkline } from "./charts.js";
import { badge, button, figures, h, link, listing, section, show, table } from "./dom.js";
import { RECORD } from "./records.js";
import { number, span } from "./units.js";

const RETENTION_WARNING = 0.75;
const LETTERS_SHOWN = 20;

function outlook(it) {
  if (it.lost > 0) return badge("fault", `has lost ${number(it.lost)} records`);
  if (it.retention_used >= RETENTION_WARNING) return badge("fault", "about to lose records");
  if (it.outlook === "keeping_up") return badge("ok", "keeping up");
  if (it.outlook === "catching_up") return `caught up in ${span(it.catch_up_ms)}`;
  return it.outlook === "never" ? badge("warning", "not catching up") : "not known yet";
}

export const READER = {
  Name: (it) => link(path`reader?name=${it.name}`, it.name),
  Kind: (it) => it.kind,
  "Records behind": (it) => number(it.records),
  "Time behind": (it) => span(it.oldest_ms),
  "In, a second": (it) => number(it.in_per_second),
  "Out, a second": (it) => number(it.out_per_second),
  Outlook: outlook,
};

export function readers(page) {
  const list = listing("Find a group or a queue", { ...READER, Lately: (it) => sparkline(it.history) });
  page.keepFresh(async () => {
    const { lags, is_complete } = await page.get("lags");
    list.update(lags);
    if (!is_complete) throw new Error("Some are missing, as their coordinator does not answer.");
  });
  return [h("h1", {}, "Groups and queues"), h("section", {}, list.element)];
}

const LETTER = {
  ...Object.fromEntries(["Time", "Key", "Value"].map((name) => [name, (it) => RECORD[name](it.record)])),
  Tries: (it) => it.tries,
  "Last error": (it) => h("pre", {}, it.last_error),
};

/** Gives its element, and the function that refreshes that. */
function queuePanel(page, queue) {
  const [body, outcome] = [h("div", {}), h("p", { role: "status" })];
  const order = (work) => () => page.attempt(work, (message) => show(outcome, badge("fault", message)));

  // It reads no more letters than were shown, or one that dies again would go round for ever.
  async function redrive(count) {
    const totals = { read: 0, redriven: 0, gone: 0 };
    while (totals.read < count) {
      const step = await page.post(path`queues/${queue}/redrive`, { limit: Math.min(1000, count - totals.read) });
      if (step.read === 0) break;
      for (const name of Object.keys(totals)) totals[name] += step[name];
    }
    show(
      outcome,
      `Sent ${number(totals.redriven)} back.`,
      totals.gone > 0 && ` ${number(totals.gone)} had left their topics.`,
    );
    await refresh();
  }

  async function refresh() {
    const { state, ready, leased, waiting, dead, totals, problems } = await page.get(path`queues/${queue}`);
    const peek = () => page.get(path`queues/${queue}/records?dead=true&limit=${LETTERS_SHOWN}`);
    const letters = await (dead > 0 ? peek() : Promise.resolve({ records: [] })).catch((error) => ({
      records: [],
      error,
    }));
    const counts = {
      Ready: ready,
      Leased: leased,
      Waiting: waiting,
      Dead: dead,
      Accepted: totals.accepted,
      Skipped: totals.skipped,
    };
    const shown = figures({
      State: state,
      ...Object.fromEntries(Object.entries(counts).map(([name, count]) => [name, number(count)])),
    });
    const actions = [
      button(
        "Redrive the oldest",
        order(() => redrive(1)),
        dead === 0,
      ),
      button(
        "Redrive all",
        order(() => redrive(dead)),
        dead === 0,
      ),
    ];
    show(
      body,
      section(
        "Queue",
        shown,
        problems.map((problem) => h("p", { class: "warning" }, problem)),
      ),
      section(
        "Dead letters",
        h("div", { class: "row" }, actions),
        table(LETTER, letters.records, letters.error?.message),
      ),
    );
  }
  return [h("div", {}, body, outcome), refresh];
}

export function reader(page, name) {
  const [body, [panel, refreshQueue]] = [h("div", {}), queuePanel(page, name)];
  const list = listing(false, {
    Topic: (it) => link(path`topic?name=${it.topic}`, it.topic),
    Partition: (it) => it.partition,
    Position: (it) => number(it.position),
    "Records behind": READER["Records behind"],
    "Time behind": READER["Time behind"],
  });
  page.keepFresh(async () => {
    const lag = await page.get(path`lags/${name}`);
    const shown = Object.entries(READER)
      .slice(1)
      .map(([heading, cell]) => [heading, cell(lag)]);
    const totals = figures({ ...Object.fromEntries(shown), "Oldest expires in": span(lag.expires_in_ms) });
    show(body, h("section", {}, totals), section("Lag", lagChart(lag.history)));
    list.update(lag.partitions);
    if (lag.kind === "queue") await refreshQueue();
  });
  return [h("h1", {}, name), body, panel, section("Partitions", list.element)];
}
