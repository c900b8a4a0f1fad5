// Changes a topic's retention, but only after showing what would be deleted.

import { path } from "./api.js";
import { button, field, form, h, show } from "./dom.js";
import { duration, number, parseDuration, parseSize, size } from "./units.js";

export function retentionEditor(page, topic) {
  const outcome = h("div", { role: "status" });
  const report = (message) => show(outcome, h("p", { class: "fault" }, message));
  const input = (placeholder) => h("input", { placeholder, oninput: () => show(outcome) });
  const [age, bytes] = [input("7d, 12h or forever"), input("10GiB or none")];
  const send = (body) => page.post(path`topics/${topic}/retention`, body);

  async function preview() {
    const typed = () => `${age.value}\n${bytes.value}`;
    const [submitted, limits] = [typed(), { ms: parseDuration(age.value), bytes: parseSize(bytes.value) }];
    if (!submitted.trim()) throw new Error("Give a time, a size or both.");
    const { partitions, unread_by, undo_ms, uploads_off } = await send({ ...limits, dry_run: true });
    if (typed() !== submitted) return;
    const sum = (name) => partitions.reduce((total, partition) => total + partition[name], 0);
    const apply = async () => {
      await send(limits);
      show(outcome, h("p", { class: "ok" }, "The retention is changed."));
      age.focus();
    };
    const condition = uploads_off ? " only if all are uploaded already" : "";
    const fate = undo_ms > 0 ? `, and could be recovered for ${duration(undo_ms)}${condition}` : " for good";
    const loss = `${number(sum("records"))} records, about ${size(sum("bytes"))}, would be deleted${fate}.`;
    show(
      outcome,
      h("p", {}, sum("records") > 0 ? loss : "No record would be deleted now."),
      unread_by.length > 0 && h("p", { class: "warning" }, `Some are not yet read by ${unread_by.join(", ")}.`),
      button("Apply", () => page.attempt(apply, report)),
    );
  }

  const fields = [
    field("Keep for", age),
    field("Keep in each partition", bytes),
    h("button", { type: "submit" }, "Preview"),
  ];
  return [form(() => page.attempt(preview, report), fields), outcome];
}
