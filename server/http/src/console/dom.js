// Builds DOM elements. A string is always inserted as text, never as HTML.

const PAGE_ROWS = 50;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(2).filter((child) => child !== false && child !== null && child !== undefined));
  return element;
}

export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Updates only the nodes that differ, so that a refresh keeps the focus and the text selection. */
export function show(container, ...children) {
  patchChildren(container, [...h("div", {}, ...children).childNodes]);
}

function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((fresh, index) => {
    const old = present[index];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (old instanceof Element) patch(old, fresh);
    else if (old.data !== fresh.data) old.data = fresh.data;
  });
}

function patch(old, fresh) {
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = fresh.onclick;
  patchChildren(old, [...fresh.childNodes]);
}

export const section = (title, ...children) => h("section", {}, h("h2", {}, title), ...children);
export const badge = (verdict, text = verdict) => h("span", { class: verdict }, text);
export const link = (route, text) => h("a", { href: `#/${route}` }, text);
export const field = (label, input) => h("label", {}, label, input);

export function button(text, onclick, isDisabled = false) {
  return h("button", { type: "button", "aria-disabled": isDisabled, onclick: isDisabled ? null : onclick }, text);
}

export function form(submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { onsubmit }, ...children);
}

export function figures(values) {
  return h(
    "dl",
    {},
    Object.entries(values).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );
}

/** `columns` maps each heading to what a row shows under it. */
export function table(columns, rows, emptyText = "There are none.") {
  if (rows.length === 0) return h("p", { class: "quiet" }, emptyText);
  const head = h(
    "tr",
    {},
    Object.keys(columns).map((name) => h("th", { scope: "col" }, name)),
  );
  const tableRow = (row) =>
    h(
      "tr",
      {},
      Object.values(columns).map((cell) => h("td", {}, cell(row))),
    );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, rows.map(tableRow)));
}

/** A paginated table. With a `label`, it also has a field that filters the rows by name. */
export function pagedTable(label, columns) {
  const body = h("div", {});
  const search = h("input", { type: "search", oninput: () => showPageAt(0) });
  let [all, first] = [[], 0];
  function showPageAt(index) {
    const rows = all.filter((row) => !search.value || row.name.toLowerCase().includes(search.value.toLowerCase()));
    first = index < rows.length ? index : 0;
    const end = Math.min(first + PAGE_ROWS, rows.length);
    const pages = h(
      "div",
      { class: "row" },
      button("Previous", () => showPageAt(first - PAGE_ROWS), first === 0),
      button("Next", () => showPageAt(end), end === rows.length),
      `${first + 1}–${end} of ${rows.length}`,
    );
    show(body, h("div", {}, rows.length > PAGE_ROWS && pages), table(columns, rows.slice(first, end)));
  }
  const update = (rows) => {
    all = rows;
    showPageAt(first);
  };
  return { element: h("div", {}, label && h("div", { class: "row" }, field(label, search)), body), update };
}
