// Shows the view that the URL names, and refreshes that view until the URL changes.

import { ApiError, call, hasLogin, logIn, logOut } from "./api.js";
import { cluster } from "./cluster.js";
import { field, form, h, section } from "./dom.js";
import { reader, readers } from "./readers.js";
import { records } from "./records.js";
import { topic, topics } from "./topics.js";

const REFRESH_MS = 2000;
/** Each view, with the navigation section that it belongs to. */
const VIEWS = new Map([
  ["cluster", [cluster, "cluster"]],
  ["topics", [topics, "topics"]],
  ["topic", [topic, "topics"]],
  ["records", [records, "topics"]],
  ["readers", [readers, "readers"]],
  ["reader", [reader, "readers"]],
]);

const [main, errorBanner, logOutButton] = ["main", "#trouble", "#log-out"].map((name) => document.querySelector(name));
let viewController = new AbortController();

/** A view's access to the API. Its requests and its polling stop when the user leaves the view. */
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

  /**
   * Runs `work`, and passes the message of any error to `report`. Status 401 shows the login form
   * instead.
   */
  async attempt(work, report) {
    try {
      await work();
    } catch (error) {
      if (this.signal.aborted) return;
      if (error instanceof ApiError && error.status === 401) askForLogin(hasLogin() ? error.message : "");
      else report(error instanceof TypeError ? `The node does not answer: ${error.message}` : error.message);
    }
  }

  async poll(refresh) {
    while (!this.signal.aborted) {
      let message = "";
      if (!document.hidden)
        await this.attempt(refresh, (cause) => {
          message = cause;
        });
      if (!this.signal.aborted && errorBanner.textContent !== message) errorBanner.textContent = message;
      await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    }
  }
}

function resetView(message) {
  viewController.abort();
  viewController = new AbortController();
  errorBanner.textContent = message;
  logOutButton.hidden = !hasLogin();
}

function askForLogin(message) {
  logOut();
  resetView(message);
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
  const [view, navSection] = VIEWS.get(name) ?? VIEWS.get("cluster");
  resetView("");
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === `#/${navSection}` ? "page" : null;
  main.replaceChildren(...view(new Page(viewController.signal), new URLSearchParams(query).get("name") ?? ""));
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
