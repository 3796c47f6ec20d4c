// Calls the routes of routes.py with the visitor's key, and follows the fleet's status.
import { toast, withdrawToast } from "./dom.js";

const KEY = "corral.v1.key";
const POLL_MS = 2000;
const STATUS_MS = 15_000;
const OFFLINE = {
  trouble: "This page cannot reach its server, and will keep trying. What you type is kept.",
  isOnline: false,
};

export class NoServer extends Error {
  message = "The page could not reach its server. Try again.";
  isPassing = true;
}

/** The API key. It lasts as long as the tab, unless it is remembered. */
export const key = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY) ?? "",
  isRemembered: () => localStorage.getItem(KEY) !== null,

  set(value, remember) {
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
    try {
      if (value) (remember ? localStorage : sessionStorage).setItem(KEY, value);
    } catch {
      toast("This browser's storage is full, so the key lasts only as long as this tab.");
      sessionStorage.setItem(KEY, value);
    }
    return refresh();
  },
};

function noServer(error) {
  throw error.name === "AbortError" ? error : new NoServer();
}

async function post(route, body, signal) {
  const response = await fetch(new URL(`../${route}`, import.meta.url), {
    method: "POST",
    headers: { "content-type": "application/json", "x-corral-key": encodeURIComponent(key.get()) },
    body: body instanceof Blob ? body : JSON.stringify(body),
    signal,
  }).catch(noServer);
  if (response.ok) return response;
  if (response.status === 413) throw new Error("That is too large to send. Remove an attachment.");
  const { error, ...status } = await response.json().catch(() => ({}));
  if (!error) throw new NoServer();
  const isPassing = response.status !== 400;
  throw Object.assign(new Error(error), { isPassing, status: { trouble: error, ...status } });
}

/** Return a route's reply, or throw an error whose message is for the visitor. */
export async function call(route, body = {}, signal = undefined) {
  return (await post(route, body, signal)).json().catch(noServer);
}

export const readText = (file) => call(`text?name=${encodeURIComponent(file.name)}`, file);

/** Yield the frames of a reply, up to the one that has `end`. */
export async function* frames(route, body, signal) {
  const reader = (await post(route, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  while (true) {
    const { value, done } = await reader.read().catch(noServer);
    if (done) throw new NoServer();
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      const frame = JSON.parse(line);
      yield frame;
      if (frame.end) return;
    }
  }
}

/** The last known models and need for a key, and what is wrong now. */
export const status = { models: [], trouble: "", needsKey: false, isOnline: false };
const watchers = [];
const keyWatchers = [];
const retries = [];
let keyInUse = key.get();
let newest = 0;

/** Call `watcher` now, and after each look at the status. */
export function watchStatus(watcher) {
  watchers.push(watcher);
  watcher();
}

/** Call `watcher` whenever the trouble at the top of the page has ended. */
export function watchRecovery(watcher) {
  let hadTrouble = false;
  watchStatus(() => {
    if (hadTrouble && !status.trouble) watcher();
    hadTrouble = Boolean(status.trouble);
  });
}

/** Call `watcher` when the key changes, so that it drops what it shows of the last key's. */
export function watchKey(watcher) {
  keyWatchers.push(watcher);
}

/** If an error's cause may pass, call `retry` once the server answers again. */
export function retryAfter(error, retry) {
  if (error.isPassing) retries.push(retry);
}

function noteKey() {
  if (key.get() === keyInUse) return;
  keyInUse = key.get();
  Object.assign(status, { models: [], trouble: "" });
  withdrawToast("refusal");
  keyWatchers.forEach((watcher) => watcher());
}

async function refresh() {
  const mine = ++newest;
  noteKey(); // Another tab may have changed it too.
  const news = await call("status", {}, AbortSignal.timeout(STATUS_MS)).catch((error) => error.status ?? OFFLINE);
  if (mine !== newest) return; // It was asked with an older key.
  Object.assign(status, { isOnline: true }, news);
  watchers.forEach((watcher) => watcher());
  if (news.models) retries.splice(0).forEach((retry) => retry());
}

(async () => {
  while (true) {
    await refresh();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
