// Groups and queues: how far behind each is, and a queue's dead letters.

import { path } from "./api.js";
import { lagChart, sparkline } from "./charts.js";
import { badge, button, figures, h, link, pagedTable, section, show, table } from "./dom.js";
import { RECORD_COLUMNS } from "./records.js";
import { duration, number } from "./units.js";

const RETENTION_WARNING = 0.75;
const DEAD_LETTERS_SHOWN = 20;

function outlook(row) {
  if (row.lost > 0) return badge("fault", `has lost ${number(row.lost)} records`);
  if (row.retention_used >= RETENTION_WARNING) return badge("fault", "about to lose records");
  if (row.outlook === "keeping_up") return badge("ok", "keeping up");
  if (row.outlook === "catching_up") return `caught up in ${duration(row.catch_up_ms)}`;
  return row.outlook === "never" ? badge("warning", "not catching up") : "not known yet";
}

export const READER_COLUMNS = {
  Name: (row) => link(path`reader?name=${row.name}`, row.name),
  Kind: (row) => row.kind,
  "Records behind": (row) => number(row.records),
  "Time behind": (row) => duration(row.oldest_ms),
  "In, a second": (row) => number(row.in_per_second),
  "Out, a second": (row) => number(row.out_per_second),
  Outlook: outlook,
};

export function readers(page) {
  const list = pagedTable("Find a group or a queue", { ...READER_COLUMNS, Lately: (row) => sparkline(row.history) });
  page.poll(async () => {
    const { lags, is_complete } = await page.get("lags");
    list.update(lags);
    if (!is_complete) throw new Error("Some are missing, as their coordinator does not answer.");
  });
  return [h("h1", {}, "Groups and queues"), h("section", {}, list.element)];
}

const DEAD_LETTER_COLUMNS = {
  ...Object.fromEntries(["Time", "Key", "Value"].map((name) => [name, (row) => RECORD_COLUMNS[name](row.record)])),
  Tries: (row) => row.tries,
  "Last error": (row) => h("pre", {}, row.last_error),
};

/** Returns the panel's element, and a function that refreshes the panel. */
function queuePanel(page, queue) {
  const [body, outcome] = [h("div", {}), h("p", { role: "status" })];
  const withErrorReport = (work) => () => page.attempt(work, (message) => show(outcome, badge("fault", message)));

  // Reads no more dead letters than were counted on the page. Otherwise a record that is
  // dead-lettered again would be redriven for ever.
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
    const peek = () => page.get(path`queues/${queue}/records?dead=true&limit=${DEAD_LETTERS_SHOWN}`);
    const deadLetters = await (dead > 0 ? peek() : Promise.resolve({ records: [] })).catch((error) => ({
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
        withErrorReport(() => redrive(1)),
        dead === 0,
      ),
      button(
        "Redrive all",
        withErrorReport(() => redrive(dead)),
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
        table(DEAD_LETTER_COLUMNS, deadLetters.records, deadLetters.error?.message),
      ),
    );
  }
  return [h("div", {}, body, outcome), refresh];
}

export function reader(page, name) {
  const [body, [panel, refreshQueue]] = [h("div", {}), queuePanel(page, name)];
  const list = pagedTable(false, {
    Topic: (row) => link(path`topic?name=${row.topic}`, row.topic),
    Partition: (row) => row.partition,
    Position: (row) => number(row.position),
    "Records behind": READER_COLUMNS["Records behind"],
    "Time behind": READER_COLUMNS["Time behind"],
  });
  page.poll(async () => {
    const lag = await page.get(path`lags/${name}`);
    const shown = Object.entries(READER_COLUMNS)
      .slice(1)
      .map(([heading, cell]) => [heading, cell(lag)]);
    const totals = figures({ ...Object.fromEntries(shown), "Oldest expires in": duration(lag.expires_in_ms) });
    show(body, h("section", {}, totals), section("Lag", lagChart(lag.history)));
    list.update(lag.partitions);
    if (lag.kind === "queue") await refreshQueue();
  });
  return [h("h1", {}, name), body, panel, section("Partitions", list.element)];
}
