// The node's /v1 routes, with the login of this tab.

const LOGIN = "authorization";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A template tag that makes each value one part of a path or a query. */
export const path = (texts, ...values) => String.raw({ raw: texts }, ...values.map(encodeURIComponent));

/** With no user, the secret is a token. */
export function logIn(user, secret) {
  const pair = String.fromCharCode(...new TextEncoder().encode(`${user}:${secret}`));
  sessionStorage.setItem(LOGIN, user ? `Basic ${btoa(pair)}` : `Bearer ${encodeURI(secret.trim())}`);
}

export const logOut = () => sessionStorage.removeItem(LOGIN);
export const hasLogin = () => sessionStorage.getItem(LOGIN) !== null;

/** With a body, it is a POST. */
export async function call(route, { body, signal } = {}) {
  const headers = {
    "x-requested-with": "console",
    ...(hasLogin() && { authorization: sessionStorage.getItem(LOGIN) }),
  };
  const response = await fetch(`v1/${route}`, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers,
    signal,
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.message);
  return answer;
}
