// Conversations live in localStorage, one under each key, as {version: 1, id, messages, updated}.
// Newer ones may also have a title, a model, settings, and the time at which they were `deleted`.
//
// A signed-in person's live on the server, and are here only from a change until sync.js has sent it.
// Such a one has a `base`, which says from what on the server it began.
import { newId, toast, withdrawToast } from "./dom.js";
import * as leases from "./leases.js";
import * as visitor from "./person.js";
import * as remote from "./remote.js";
import { drafts, kept, write } from "./storage.js";

const PREFIX = `${visitor.PREFIX}chat.`;
// A model and settings that are chosen during an answer wait here, as its tab writes the chat.
const CHOICES = `${visitor.PREFIX}choices.`;
const UNSAVED = `${visitor.PREFIX}unsaved`;
const TITLE_LENGTH = 60;
export const DAYS_IN_TRASH = 30;

export const blank = (model) => ({ version: 1, id: newId(), messages: [], model });

/** The JSON of the conversations for which there was no room, by their keys. */
const unsaved = new Map(JSON.parse(sessionStorage.getItem(UNSAVED)));
sessionStorage.removeItem(UNSAVED);
// The tab's own storage has room of its own, and carries them over a reload.
addEventListener("pagehide", () => write(sessionStorage, UNSAVED, [...unsaved]));

const read = (key) => unsaved.get(key) ?? localStorage.getItem(key);

const watchers = [];
const ownWatchers = [];

function put(chat) {
  if (!visitor.person) return putHere(chat);
  putHere({ ...chat, base: changed(chat.id)?.base ?? baseOf(remote.load(chat.id)) });
  ownWatchers.forEach((watcher) => watcher());
}

function removeHere(id) {
  unsaved.delete(PREFIX + id);
  localStorage.removeItem(PREFIX + id);
}

function putHere(chat) {
  if (write(localStorage, PREFIX + chat.id, chat)) unsaved.delete(PREFIX + chat.id);
  else unsaved.set(PREFIX + chat.id, JSON.stringify(chat));
}

const putUnsaved = () => [...unsaved.values()].forEach((chat) => putHere(JSON.parse(chat)));

// Another tab may have made room. Only one tab has the focus, so no two write at once.
addEventListener("focus", putUnsaved);
addEventListener("beforeunload", (event) => {
  putUnsaved();
  if (unsaved.size && !visitor.isLeaving) event.preventDefault();
});

// An unsaved version must not replace what another tab has stored since.
addEventListener("storage", ({ key, newValue }) => {
  if (!unsaved.has(key) || newValue === null) return;
  const ours = JSON.parse(unsaved.get(key));
  unsaved.delete(key);
  toast(`Another tab has changed "${titleOf(ours)}" too. Both versions are in the list.`);
  put({ ...ours, id: newId() });
});

export const isStored = (id) => read(PREFIX + id) !== null || remote.has(id);

const choicesFor = (id) => JSON.parse(localStorage.getItem(CHOICES + id));

/** Return a conversation as this browser holds it, if it does. */
export const changed = (id) => JSON.parse(read(PREFIX + id));

/** Return a conversation, unless there is none or it is still to be fetched. */
export function load(id) {
  const chat = changed(id) ?? remote.load(id);
  return chat ? { ...chat, ...choicesFor(id) } : null;
}

function idsHere() {
  const keys = [...new Set([...Object.keys(localStorage), ...unsaved.keys()])];
  return keys.filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
}

export const allChanged = () => idsHere().map(changed).filter(Boolean);

/** Return all conversations, the deleted ones too, newest first. One not yet fetched has no messages. */
export function all() {
  const here = new Set(idsHere());
  const elsewhere = [...remote.ids()].filter((id) => !here.has(id));
  const chats = [...[...here].map(load), ...elsewhere.map(remote.peek)];
  return chats.filter(Boolean).sort((a, b) => b.updated - a.updated);
}

/** Return the conversation with which the page opens, unless that is a new one. */
export function toOpen() {
  const live = all().filter((chat) => !chat.deleted);
  const last = kept.get("open");
  return last === "" ? undefined : (live.find((chat) => chat.id === last) ?? live[0]);
}

/**
 * Store a conversation. Only `amend` renames or deletes it.
 * If another tab has gone on with it meanwhile, this one gets a new id, so that both are kept.
 */
export function save(chat) {
  const stored = load(chat.id);
  if (stored && stored.updated !== chat.updated) chat.id = newId();
  else if (stored) Object.assign(chat, { title: stored.title, deleted: stored.deleted });
  chat.updated = Math.max(Date.now(), (chat.updated ?? 0) + 1);
  put(chat);
}

/** Change a conversation and store it, without getting in the way of a tab that answers in it. */
export function change(chat, changes) {
  Object.assign(chat, choicesFor(chat.id), changes);
  const { id, model, settings } = chat;
  if (leases.isHeld(id) && !changes.messages) write(localStorage, CHOICES + id, { model, settings });
  else save(chat);
  if (!leases.isHeld(id)) localStorage.removeItem(CHOICES + id);
}

/** Change a stored conversation's title or deletion, which does not make it a newer one. */
export function amend(id, changes) {
  if (isStored(id)) put({ ...load(id), ...changes });
}

/** Remove all that this browser holds of a conversation. */
export function remove(id) {
  removeHere(id);
  localStorage.removeItem(CHOICES + id);
  withdrawToast(id);
  kept.remove(`draft.${id}`);
  kept.remove(`edit.${id}`);
  putUnsaved();
}

export function titleOf(chat) {
  const first = chat.messages[0] ?? drafts.get(chat.id);
  const opening = first.content.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ");
  return chat.title || [...opening].slice(0, TITLE_LENGTH).join("") || first.files?.[0]?.name || "New chat";
}

/**
 * Call `watcher(ids, forkId)` when another tab or device changes conversations.
 * With `forkId`, this browser's own version of the one conversation now has that id.
 */
export const watch = (watcher) => watchers.push(watcher);

/** Call `watcher` when this tab changes a signed-in person's conversation. */
export const watchOwn = (watcher) => ownWatchers.push(watcher);

const tell = (...news) => watchers.forEach((watcher) => watcher(...news));

addEventListener("storage", ({ key }) => {
  const prefix = [PREFIX, CHOICES].find((each) => key?.startsWith(each));
  if (prefix) tell([key.slice(prefix.length)]);
});
remote.watch(tell);

/** Whether a conversation is stored only so that its draft can be found. It stays on this device. */
export const isDraftOnly = (chat) => !(chat.messages.length || chat.settings || chat.title || chat.base?.revision);

/** Return what tells versions of a conversation apart. A program that edits one may leave its time alone. */
export const stampOf = (chat) => `${chat.updated} ${JSON.stringify(chat.messages).length}`;

/** `stamps` has the stamp of the server's version, and then those of ours that it may have got since. */
function baseOf(stored) {
  const { revision = 0, title, deleted } = stored ?? {};
  return { revision, title, deleted, stamps: [stored ? stampOf(stored) : ""] };
}

/** Return a changed conversation, and note that the server may have it from now on. */
export function beginSending(id) {
  const chat = changed(id);
  if (chat && !chat.base.stamps.includes(stampOf(chat))) {
    chat.base.stamps.push(stampOf(chat));
    putHere(chat);
  }
  return chat;
}

/** Note that the server has taken a version of ours. */
export function rebase(id, stored) {
  const chat = changed(id);
  if (chat) putHere({ ...chat, base: baseOf(stored) });
}

/** Drop the browser's copy of a conversation that was sent, unless it has changed again. */
export function endSending(sent) {
  const chat = changed(sent.id);
  if (chat && ["updated", "title", "deleted"].every((name) => chat[name] === sent[name])) removeHere(sent.id);
}

/** Make `chat` the change to what the server has now. Without one, drop the change. */
export function replaceChanged(id, chat) {
  if (chat) putHere({ ...chat, base: baseOf(remote.load(id)) });
  else removeHere(id);
  tell([id]);
}

/** Move this browser's version of a conversation to a new id, with what was being typed in it. */
export function fork(id) {
  const chat = { ...changed(id), id: newId(), base: baseOf() };
  removeHere(id);
  putHere(chat);
  for (const kind of ["draft", "edit"]) {
    const typed = kept.get(`${kind}.${id}`);
    kept.remove(`${kind}.${id}`);
    if (typed) kept.set(`${kind}.${chat.id}`, typed);
  }
  tell([id], chat.id);
  return chat.id;
}
