// HTTP requests to the server, with bearer token authentication.

import { promptText } from "./dialogs.js";

const TOKEN_PREFIX = "#token=";
const TOKEN_HELP =
  "It follows #token= in the link that tclds-rt serve printed. The server keeps it in the file ~/.local/share/tclds/token, " +
  "unless it was given one with --token or TCLDS_TOKEN.";
let pendingPrompt = null;

/** Move the token from the URL's fragment to the session storage, so that the address bar does not show it. */
function readTokenFromUrl() {
  if (!location.hash.startsWith(TOKEN_PREFIX)) return;
  sessionStorage.token = location.hash.slice(TOKEN_PREFIX.length);
  history.replaceState(null, "", location.pathname);
}
readTokenFromUrl();
addEventListener("hashchange", () => {
  readTokenFromUrl();
  location.reload();
});

async function promptForToken() {
  const title = sessionStorage.token ? "That token was refused. Enter the current one" : "Enter this server's token";
  const input = await promptText(title, { detail: TOKEN_HELP, submitLabel: "Connect", cancelLabel: null });
  if (input) sessionStorage.token = encodeURI(input.split(TOKEN_PREFIX).at(-1).trim()); // headers allow only ASCII
  pendingPrompt = null;
}

/** Return the response of `api/path`. A thrown error has the server's message, and a `status` and `headers` if the server responded. */
export async function sendRequest(method, path, { query = {}, json, body, timeoutSeconds, signal } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  for (;;) {
    const headers = json ? { "Content-Type": "application/json" } : {};
    const token = sessionStorage.token;
    if (token) headers.Authorization = `Bearer ${token}`;
    const abortSignal = timeoutSeconds ? AbortSignal.timeout(1000 * timeoutSeconds) : signal;
    const options = { method, headers, signal: abortSignal, body: json ? JSON.stringify(json) : body };
    const response = await fetch(`api/${path}?${parameters}`, options).catch(() => {
      throw new Error("the server does not answer: check that it is running");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { detail = "the server cannot be reached properly: try again" } = await response.json().catch(() => ({}));
      throw Object.assign(new Error(detail), { status: response.status, headers: response.headers });
    }
    if (token === sessionStorage.token) await (pendingPrompt ??= promptForToken());
  }
}

export const requestJson = async (...args) => (await sendRequest(...args)).json();
export const requestBlob = async (...args) => (await sendRequest(...args)).blob();
