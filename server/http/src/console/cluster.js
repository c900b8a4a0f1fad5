// The cluster's health: what `esker doctor` finds, and each node's figures.

import { badge, figures, h, section, show, table } from "./dom.js";
import { milliseconds, number, size, span } from "./units.js";

const FINDING = {
  Check: (it) => it.check,
  Verdict: (it) => badge(it.verdict),
  Detail: (it) => [it.detail, it.next_step && h("div", { class: "quiet" }, `Next: ${it.next_step}.`)],
};

function state({ version, draining }) {
  if (!version) return badge("fault", "down");
  return draining ? badge("warning", "draining") : badge("ok", "up");
}

const NODE = {
  Node: (it) => it.id,
  Address: (it) => it.address,
  State: state,
  Leads: (it) => `${number(it.leaders)} of ${number(it.replicas)}`,
  Canary: (it) => (it.canary?.error ? badge("fault", "fails") : milliseconds(it.canary?.delay_ms)),
  Sync: (it) => milliseconds(it.sync_ms),
  "On disk": (it) => size(it.disk_used_bytes),
  Headroom: (it) => size(it.disk_headroom_bytes),
  "Full in": (it) => span(it.disk_full_in_ms),
  "To upload": (it) => size(it.upload_pending_bytes),
};

export function cluster(page) {
  const body = h("div", {});
  page.keepFresh(async () => {
    const { cluster, vitals, findings } = await page.get("cluster");
    const sum = (name) => vitals.reduce((total, it) => total + it[name], 0);
    const nodes = cluster.nodes.map((node) => ({ ...node, ...vitals.find((it) => it.node === node.id) }));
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
      section("Findings", table(FINDING, findings)),
      section("Nodes", table(NODE, nodes)),
    );
  });
  return [h("h1", {}, "Cluster"), body];
}
