// Calls the routes of routes.py with the visitor's key or session, and follows the fleet's status.
import { toast, withdrawToast } from "./dom.js";

const KEY = "corral.v1.key";
const POLL_MS = 2000;
const STATUS_MS = 15_000;
const OFFLINE = {
  trouble: "This page cannot reach its server, and will keep trying. What you type is kept.",
  isOnline: false,
};
const AT_PROXY = "Your sign-in has ended. Reload the page to sign in again. What you have typed is kept.";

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

/** Return the address of a step of the gateway's sign-in, which stands beside /ui or in the UI's root. */
export function authUrl(step) {
  const page = new URL("../../", import.meta.url).href;
  return new URL(`auth/${step}`, page.replace(/\/ui\/$/, "/"));
}

let actingAs;

/** Have the server refuse this page's calls once someone other than `person` is signed in. */
export function actAs(person) {
  actingAs = person;
}

function headersFor(route) {
  const headers = { "content-type": "application/json", "x-corral-key": encodeURIComponent(key.get()) };
  if (actingAs !== undefined && route !== "status") headers["x-corral-person"] = encodeURIComponent(actingAs);
  return headers;
}

let hasSignIn;

/** Return whether the gateway signs people in by itself. It is asked until it has answered once. */
async function canSignIn() {
  const asking = { signal: AbortSignal.timeout(STATUS_MS) };
  hasSignIn ??= await fetch(authUrl("methods"), asking)
    .then((response) => response.json())
    .then((methods) => methods.oidc)
    .catch(() => undefined);
  return Boolean(hasSignIn);
}

async function refusalOf(response) {
  const { error, ...status } = await response.json().catch(() => ({}));
  const isTooLarge = response.status === 413 && status.code !== "storage_full";
  if (isTooLarge) return new Error("That is too large to send. Remove an attachment.");
  const isProxysLogin = actingAs && !error && (response.type === "opaqueredirect" || response.status === 401);
  if (isProxysLogin) return Object.assign(new Error(AT_PROXY), { isPassing: true, status: { trouble: AT_PROXY } });
  if (!error) return new NoServer();
  let message = error;
  if (status.needsKey && !key.get()) {
    if (actingAs) message = "You are no longer signed in. What you have typed is kept until you sign in again.";
    else if (await canSignIn()) message = "Sign in, or enter an API key.";
  }
  const isRefused = response.status === 401 || response.status === 403;
  const isPassing = response.status !== 400;
  return Object.assign(new Error(message), { isPassing, status: { trouble: message, isRefused, ...status } });
}

function noServer(error) {
  throw error.name === "AbortError" ? error : new NoServer();
}

async function post(route, body, signal) {
  const response = await fetch(new URL(`../${route}`, import.meta.url), {
    method: "POST",
    headers: headersFor(route),
    body: body instanceof Blob ? body : JSON.stringify(body),
    redirect: actingAs ? "manual" : "follow",
    signal,
  }).catch(noServer);
  if (response.ok) return response;
  throw await refusalOf(response);
}

/** Return a route's reply, or throw an error whose message is for the visitor. */
export async function call(route, body = {}, signal = undefined) {
  return (await post(route, body, signal)).json().catch(noServer);
}

export const readText = (file) => call(`text?name=${encodeURIComponent(file.name)}`, file);

/** Return a recording's transcript. The model is found first, to spare an upload in vain. */
export async function transcribe(file) {
  const query = new URLSearchParams({ name: file.name });
  query.set("model", await call(`speech-model?${query}`));
  for await (const { error, text } of frames(`transcript?${query}`, file)) {
    if (error) throw new Error(error);
    if (text) return text;
  }
}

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

/** The last known models and need for a key, and what is wrong now. `person` and `via` are as in /me. */
export const status = { models: [], trouble: "", needsKey: false, isOnline: false };

export const isSignedIn = () => status.via === "session" || status.via === "proxy";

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
  if (news.isRefused || news.via === "key") news.canSignIn = await canSignIn();
  if (mine !== newest) return; // It was asked with an older key.
  Object.assign(status, { isOnline: true, isRefused: false, code: undefined }, news);
  watchers.forEach((watcher) => watcher());
  if (news.models) retries.splice(0).forEach((retry) => retry());
}

(async () => {
  while (true) {
    await refresh();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
})();
