// Keeps a signed-in person's chats on the server.
//
// A change is stored in the browser first, and stays there until the server has it. So an outage, a
// full store or an ended session loses nothing. If another device has gone on with the same chat,
// ours gets a new id, and both are kept.
import * as conversations from "./conversations.js";
import { fill, h, newId, notice, toast } from "./dom.js";
import * as leases from "./leases.js";
import { hasText } from "./messages.js";
import { isLeaving, person, prefixOf } from "./person.js";
import * as remote from "./remote.js";
import { watchRecovery } from "./server.js";
import { drafts, files, kept } from "./storage.js";

const PAUSE_MS = 200;
const LIVE_ANSWER_MS = 5000;
const POLL_MS = 10_000;

/** Says why changes have not reached the server, for as long as that lasts. */
export const trouble = h("div.sync-trouble");

const pushedAt = new Map();
let queue = Promise.resolve();
let timer;
let isFull = false;
let isPolling = false;

/** Run `work` after all earlier work, so that no two calls for one chat cross. */
function inTurn(work) {
  const done = queue.then(work);
  queue = done.catch(() => {});
  return done;
}

/** Whether a changed chat should go to the server now. */
function isDue(chat) {
  if (conversations.isDraftOnly(chat) || leases.isElsewhere(chat.id)) return false;
  if (!leases.isHeld(chat.id)) return true;
  // A question that gets no answer is taken back, so it waits for the answer's first words.
  const last = chat.messages.at(-1);
  return Boolean(last) && hasText(last) && Date.now() > (pushedAt.get(chat.id) ?? 0) + LIVE_ANSWER_MS;
}

async function push(id) {
  const ours = conversations.beginSending(id);
  if (!ours) return;
  const { base, ...chat } = ours;
  pushedAt.set(id, Date.now());
  const stored = await remote.put(chat, base.revision);
  if (!stored) return push(reconcile(id, await remote.get(id)));
  conversations.rebase(id, stored);
  await remote.putAttachments(stored);
  conversations.endSending(chat);
  await files.removeUnused(remote.filesOf(chat));
}

/** Join our changes with what the server has now. Return the id under which they are to be sent. */
function reconcile(id, theirs) {
  const ours = conversations.changed(id);
  if (!ours) return id;
  const { stamps } = ours.base;
  const stamp = conversations.stampOf(ours);
  if (stamp === stamps[0]) {
    // We have only renamed it, or moved it to or from the trash.
    conversations.replaceChanged(id, theirs && { ...theirs, ...labelsOf(ours, theirs) });
  } else if (!theirs || [...stamps, stamp].includes(conversations.stampOf(theirs))) {
    conversations.replaceChanged(id, { ...ours, ...labelsOf(ours, theirs ?? ours) });
  } else {
    toast(`Another device has gone on with "${conversations.titleOf(ours)}" too. Both versions are in the list.`);
    return conversations.fork(id);
  }
  return id;
}

/** Return the title and the deletion: ours where we have changed them, and otherwise theirs. */
function labelsOf(ours, theirs) {
  const pick = (name) => (ours[name] === ours.base[name] ? theirs[name] : ours[name]);
  return { title: pick("title"), deleted: pick("deleted") };
}

async function pushAll() {
  let failure;
  for (const chat of conversations.allChanged().filter(isDue)) {
    if (isLeaving) return;
    await push(chat.id).catch((error) => (failure = error));
  }
  isFull = failure?.status?.code === "storage_full";
  show(failure && `Your last changes are kept on this device until the server takes them. ${failure.message}`);
}

function show(message = "") {
  if (trouble.textContent !== message) fill(trouble, notice(message));
}

async function pull() {
  try {
    await remote.refresh();
    return true;
  } catch (error) {
    // The top of the page tells of any other cause.
    const isStore = ["store_unavailable", "invalid_request"].includes(error.status?.code);
    if (isStore && !trouble.textContent) show(`Your stored chats cannot be read now. ${error.message}`);
    return false;
  }
}

function pushSoon() {
  timer ??= setTimeout(
    () =>
      inTurn(() => {
        timer = undefined;
        return pushAll();
      }),
    PAUSE_MS,
  );
}

async function poll({ isRoutine = false } = {}) {
  if (isPolling || isLeaving) return;
  isPolling = true;
  // An attachment for which there is no room is not uploaded over and over.
  if (!(isRoutine && isFull)) await inTurn(pushAll);
  if (!document.hidden) await inTurn(pull);
  isPolling = false;
}

/** Send every change now, and return how many chats the server still lacks. */
export async function flush() {
  await inTurn(pushAll);
  return conversations.allChanged().filter((chat) => !conversations.isDraftOnly(chat)).length;
}

/** Run `action` once a chat is here whole. That is at once, unless it has to be fetched. */
export function withWhole(id, action) {
  if (conversations.load(id) || !remote.has(id)) return action();
  remote.get(id).then(action, (error) => toast(`The chat could not be opened. ${error.message}`));
}

/** Return all the chats that are not in the trash, whole. */
export async function allWhole() {
  const chats = [];
  for (const { id, deleted } of conversations.all()) {
    if (!deleted) chats.push(conversations.load(id) ?? (await remote.get(id)));
  }
  return chats.filter(Boolean);
}

/** Delete a chat for good, wherever it is. Without sign-in, that is done when this returns. */
export async function removeForGood(id) {
  if (!person) return conversations.remove(id);
  await inTurn(async () => {
    const chat = conversations.load(id) ?? (await remote.get(id));
    const attached = [...(chat ? remote.filesOf(chat) : []), ...drafts.get(id).files];
    if (chat && (remote.has(id) || !conversations.isDraftOnly(chat))) await remote.remove(id);
    conversations.remove(id);
    await files.removeUnused(attached);
  });
  pushSoon(); // There may be room now.
}

export async function emptyOldTrash() {
  const limit = Date.now() - conversations.DAYS_IN_TRASH * 86_400_000;
  const old = conversations.all().filter((chat) => chat.deleted && chat.deleted < limit);
  // What cannot be deleted now is tried again when the page is next opened.
  await Promise.allSettled(old.map((chat) => removeForGood(chat.id)));
}

const BROWSER = prefixOf("");

/** Return the ids of the chats that this browser holds from before anyone signed in. */
export function inBrowser() {
  const start = `${BROWSER}chat.`;
  const keys = person ? Object.keys(localStorage).filter((key) => key.startsWith(start)) : [];
  return keys.map((key) => key.slice(start.length));
}

/** Move those chats to the person. Each leaves the browser only once the server has all of it. */
export const bringIn = () =>
  inTurn(async () => {
    for (const id of inBrowser()) await bringOne(id);
  });

async function bringOne(id) {
  const keys = ["chat", "choices", "kept.draft", "kept.edit"].map((kind) => `${BROWSER}${kind}.${id}`);
  const [stored, choices, draft, edit] = keys.map((key) => JSON.parse(localStorage.getItem(key)));
  if (!stored) return; // Another tab has brought it in.
  const chat = { ...stored, ...choices };
  const attached = [...remote.filesOf(chat), ...(draft?.files ?? [])];
  await files.copyFromBrowser(attached);
  if (conversations.isDraftOnly(chat)) {
    conversations.save(chat);
  } else {
    // An earlier try may have stored it, and failed at an attachment.
    const there = (await remote.put(chat, 0)) ?? (await remote.get(id));
    if (!there || conversations.stampOf(there) !== conversations.stampOf(chat)) {
      chat.id = newId();
      await remote.put(chat, 0);
    }
    await remote.putAttachments(chat);
  }
  if (draft) drafts.set(chat.id, draft);
  if (edit) kept.set(`edit.${chat.id}`, edit);
  for (const key of keys) {
    localStorage.removeItem(key);
    sessionStorage.removeItem(key);
  }
  await files.removeUnused(attached, "");
  await files.removeUnused(attached);
}

/** Fetch the list, and the chat that the page will open. */
async function start() {
  if (!(await pull())) return;
  const { id } = conversations.toOpen() ?? {};
  if (id && !conversations.load(id)) await remote.get(id).catch(() => {});
}

if (person) {
  await start();
  conversations.watchOwn(pushSoon);
  pushSoon();
  watchRecovery(poll);
  setInterval(() => poll({ isRoutine: true }), POLL_MS);
  addEventListener("focus", () => poll());
  document.addEventListener("visibilitychange", () => poll());
}
