// Conversations live in localStorage, one under each key, as {version: 1, id, messages, updated}.
// Newer ones may also have a title, a model, settings, and the time at which they were `deleted`.
import { newId, toast, withdrawToast } from "./dom.js";
import * as leases from "./leases.js";
import { drafts, kept, write } from "./storage.js";

const PREFIX = "corral.v1.chat.";
// A model and settings that are chosen during an answer wait here, as its tab writes the chat.
const CHOICES = "corral.v1.choices.";
const UNSAVED = "corral.v1.unsaved";
const TITLE_LENGTH = 60;
export const DAYS_IN_TRASH = 30;

export const blank = (model) => ({ version: 1, id: newId(), messages: [], model });

/** The JSON of the conversations for which there was no room, by their keys. */
const unsaved = new Map(JSON.parse(sessionStorage.getItem(UNSAVED)));
sessionStorage.removeItem(UNSAVED);
// The tab's own storage has room of its own, and carries them over a reload.
addEventListener("pagehide", () => write(sessionStorage, UNSAVED, [...unsaved]));

const read = (key) => unsaved.get(key) ?? localStorage.getItem(key);

function put(chat) {
  if (write(localStorage, PREFIX + chat.id, chat)) unsaved.delete(PREFIX + chat.id);
  else unsaved.set(PREFIX + chat.id, JSON.stringify(chat));
}

const putUnsaved = () => [...unsaved.values()].forEach((chat) => put(JSON.parse(chat)));

// Another tab may have made room. Only one tab has the focus, so no two write at once.
addEventListener("focus", putUnsaved);
addEventListener("beforeunload", (event) => {
  putUnsaved();
  if (unsaved.size) event.preventDefault();
});

// An unsaved version must not replace what another tab has stored since.
addEventListener("storage", ({ key, newValue }) => {
  if (!unsaved.has(key) || newValue === null) return;
  const ours = JSON.parse(unsaved.get(key));
  unsaved.delete(key);
  toast(`Another tab has changed "${titleOf(ours)}" too. Both versions are in the list.`);
  put({ ...ours, id: newId() });
});

export const isStored = (id) => read(PREFIX + id) !== null;

const choicesFor = (id) => JSON.parse(localStorage.getItem(CHOICES + id));

export const load = (id) => (isStored(id) ? { ...JSON.parse(read(PREFIX + id)), ...choicesFor(id) } : null);

/** Return all conversations, the deleted ones too, newest first. */
export const all = () =>
  [...new Set([...Object.keys(localStorage), ...unsaved.keys()])]
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => load(key.slice(PREFIX.length)))
    .filter(Boolean)
    .sort((a, b) => b.updated - a.updated);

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

export function remove(id) {
  unsaved.delete(PREFIX + id);
  localStorage.removeItem(PREFIX + id);
  localStorage.removeItem(CHOICES + id);
  withdrawToast(id);
  kept.remove(`draft.${id}`);
  kept.remove(`edit.${id}`);
  putUnsaved();
}

export function emptyOldTrash() {
  const limit = Date.now() - DAYS_IN_TRASH * 86_400_000;
  all().forEach((chat) => chat.deleted < limit && remove(chat.id));
}

export function titleOf(chat) {
  const first = chat.messages[0] ?? drafts.get(chat.id);
  const opening = first.content.trim().slice(0, 2 * TITLE_LENGTH).replace(/\s+/g, " ");
  return chat.title || [...opening].slice(0, TITLE_LENGTH).join("") || first.files?.[0]?.name || "New chat";
}

/** Call `watcher` when another tab changes a conversation. */
export function watch(watcher) {
  addEventListener("storage", ({ key }) => {
    const prefix = [PREFIX, CHOICES].find((each) => key?.startsWith(each));
    if (prefix) watcher(key.slice(prefix.length));
  });
}
