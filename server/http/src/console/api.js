// Calls the node's /v1 routes with this browser tab's login.

const LOGIN_STORAGE_KEY = "authorization";

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A template tag that URL-encodes each value, so that it stays one part of a path or a query. */
export const path = (texts, ...values) => String.raw({ raw: texts }, ...values.map(encodeURIComponent));

/** Stores the login for this tab. With no user, the secret is a bearer token. */
export function logIn(user, secret) {
  const pair = String.fromCharCode(...new TextEncoder().encode(`${user}:${secret}`));
  sessionStorage.setItem(LOGIN_STORAGE_KEY, user ? `Basic ${btoa(pair)}` : `Bearer ${encodeURI(secret.trim())}`);
}

export const logOut = () => sessionStorage.removeItem(LOGIN_STORAGE_KEY);
export const hasLogin = () => sessionStorage.getItem(LOGIN_STORAGE_KEY) !== null;

/** Sends a GET, or a POST if there is a body, and returns the response's JSON. */
export async function call(route, { body, signal } = {}) {
  const headers = {
    "x-requested-with": "console",
    ...(hasLogin() && { authorization: sessionStorage.getItem(LOGIN_STORAGE_KEY) }),
  };
  const response = await fetch(`v1/${route}`, {
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers,
    signal,
  });
  const answer = await response.json();
  if (!response.ok) throw new ApiError(response.status, answer.message);
  return answer;
}
