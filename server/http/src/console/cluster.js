// The cluster's health: what `esker doctor` finds, and each node's figures.

import { badge, figures, h, section, show, table } from "./dom.js";
import { duration, milliseconds, number, size } from "./units.js";

const FINDING_COLUMNS = {
  Check: (row) => row.check,
  Verdict: (row) => badge(row.verdict),
  Detail: (row) => [row.detail, row.next_step && h("div", { class: "quiet" }, `Next: ${row.next_step}.`)],
};

function state({ version, draining }) {
  if (!version) return badge("fault", "down");
  return draining ? badge("warning", "draining") : badge("ok", "up");
}

const NODE_COLUMNS = {
  Node: (row) => row.id,
  Address: (row) => row.address,
  State: state,
  Leads: (row) => `${number(row.leaders)} of ${number(row.replicas)}`,
  Canary: (row) => (row.canary?.error ? badge("fault", "fails") : milliseconds(row.canary?.delay_ms)),
  Sync: (row) => milliseconds(row.sync_ms),
  "On disk": (row) => size(row.disk_used_bytes),
  Headroom: (row) => size(row.disk_headroom_bytes),
  "Full in": (row) => duration(row.disk_full_in_ms),
  "To upload": (row) => size(row.upload_pending_bytes),
};

export function cluster(page) {
  const body = h("div", {});
  page.poll(async () => {
    const { cluster, vitals, findings } = await page.get("cluster");
    const sum = (name) => vitals.reduce((total, node) => total + node[name], 0);
    const nodes = cluster.nodes.map((node) => ({ ...node, ...vitals.find((entry) => entry.node === node.id) }));
    const totals = figures({
      "Nodes up": `${vitals.length} of ${nodes.length}`,
      "In, a second": size(sum("in_bytes_per_second")),
      "Out, a second": size(sum("out_bytes_per_second")),
      Leaderless: number(cluster.leaderless),
      "Under-replicated": number(cluster.under_replicated),
      Moving: number(cluster.moving),
    });
    show(
      body,
      h("section", {}, totals),
      section("Findings", table(FINDING_COLUMNS, findings)),
      section("Nodes", table(NODE_COLUMNS, nodes)),
    );
  });
  return [h("h1", {}, "Cluster"), body];
}
