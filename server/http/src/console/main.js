// Shows the view that the address names, and keeps it fresh until the address changes.

import { call, hasLogin, logIn, logOut, Refusal } from "./api.js";
import { cluster } from "./cluster.js";
import { field, form, h, section } from "./dom.js";
import { reader, readers } from "./readers.js";
import { records } from "./records.js";
import { topic, topics } from "./topics.js";

const REFRESH_MS = 2000;
/** Each with the section that it is in. */
const VIEWS = new Map([
  ["cluster", [cluster, "cluster"]],
  ["topics", [topics, "topics"]],
  ["topic", [topic, "topics"]],
  ["records", [records, "topics"]],
  ["readers", [readers, "readers"]],
  ["reader", [reader, "readers"]],
]);

const [main, trouble, logOutButton] = ["main", "#trouble", "#log-out"].map((name) => document.querySelector(name));
let visit = new AbortController();

/** What a view is given. All that it starts ends with the visit. */
class Page {
  constructor(signal) {
    this.signal = signal;
  }

  get(route) {
    return call(route, { signal: this.signal });
  }

  post(route, body) {
    return call(route, { body, signal: this.signal });
  }

  /** Tells `report` of a failure. */
  async attempt(work, report) {
    try {
      await work();
    } catch (error) {
      if (this.signal.aborted) return;
      if (error instanceof Refusal && error.status === 401) askForLogin(hasLogin() ? error.message : "");
      else report(error instanceof TypeError ? `The node does not answer: ${error.message}` : error.message);
    }
  }

  async keepFresh(refresh) {
    while (!this.signal.aborted) {
      let message = "";
      if (!document.hidden)
        await this.attempt(refresh, (cause) => {
          message = cause;
        });
      if (!this.signal.aborted && trouble.textContent !== message) trouble.textContent = message;
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    }
  }
}

function begin(message) {
  visit.abort();
  visit = new AbortController();
  trouble.textContent = message;
  logOutButton.hidden = !hasLogin();
}

function askForLogin(message) {
  logOut();
  begin(message);
  const user = h("input", { autocomplete: "username" });
  const secret = h("input", { type: "password", autocomplete: "current-password", required: "" });
  const submit = () => {
    logIn(user.value, secret.value);
    route();
  };
  const fields = [field("User, or none for a token", user), field("Password or token", secret)];
  main.replaceChildren(section("Log in", form(submit, fields, h("button", { type: "submit" }, "Log in"))));
  user.focus();
}

function route() {
  const [name, query] = location.hash.slice(2).split("?");
  const [view, home] = VIEWS.get(name) ?? VIEWS.get("cluster");
  begin("");
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${home}` ? "page" : null;
  main.replaceChildren(...view(new Page(visit.signal), new URLSearchParams(query).get("name") ?? ""));
  document.title = `${main.querySelector("h1").textContent} · Esker`;
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
document.querySelector("#theme").onclick = () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
};
logOutButton.onclick = () => askForLogin("");
addEventListener("hashchange", () => {
  route();
  main.focus();
});
route();
