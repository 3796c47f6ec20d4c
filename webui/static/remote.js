// What this tab knows of a signed-in person's chats on the server, and the calls that change them.
// It is held in memory only. Each chat has a summary, and is fetched whole when it is needed.
import { fromContent, inAllVersions, withKnownShapes } from "./messages.js";
import { person } from "./person.js";
import { call } from "./server.js";
import { files } from "./storage.js";

const TIMEOUT_MS = 30_000;
const UPLOAD_MS = 600_000;
const MAX_SEARCH = 500;

/** Each chat's {id, revision, title, updated, deleted}, and the chats that have been fetched. */
const summaries = new Map();
const wholes = new Map();
const attachments = new Map();
const watchers = [];

const ask = (route, body, ms = TIMEOUT_MS) => call(route, body, AbortSignal.timeout(ms));

function unlessMissing(error) {
  if (error.status?.code !== "not_found") throw error;
}

export const has = (id) => summaries.has(id);

export const ids = () => summaries.keys();

/** Return a copy of a chat that has been fetched. */
export const load = (id) => structuredClone(wholes.get(id));

/** Return what a list needs of a chat. Do not change it. */
export const peek = (id) => wholes.get(id) ?? { ...summaries.get(id), messages: [] };

/** Call `watcher` with the ids of the chats that another device or tab has changed or deleted. */
export const watch = (watcher) => watchers.push(watcher);

const tell = (changed) => watchers.forEach((watcher) => watcher(changed));

function learn(id, chat) {
  if (!chat) {
    summaries.delete(id);
    wholes.delete(id);
  } else {
    summaries.set(id, { id, revision: chat.revision });
    wholes.set(id, chat);
  }
}

const otherTabs = new BroadcastChannel(`corral.v1.chats.${person}`);
otherTabs.onmessage = ({ data: { id, chat } }) => {
  learn(id, chat);
  tell([id]);
};

function share(id, chat) {
  learn(id, chat);
  otherTabs.postMessage({ id, chat });
}

/** Return a chat in the page's form. A program may have stored its messages as the API takes them. */
async function opened(chat) {
  const messages = [];
  for (const message of Array.isArray(chat.messages) ? chat.messages : []) {
    const content = message?.content ?? "";
    const isReadable = typeof content === "string" || Array.isArray(content);
    const read = await fromContent(isReadable ? content : String(content));
    messages.push({ role: "user", ...withKnownShapes(message), ...read });
  }
  const title = typeof chat.title === "string" ? chat.title : undefined;
  const updated = typeof chat.updated === "number" ? chat.updated : (summaries.get(chat.id)?.updated ?? 0);
  // Any other value would pass for a time long ago, and the chat would go for good.
  const deleted = typeof chat.deleted === "number" && chat.deleted > 0 ? chat.deleted : undefined;
  return { version: 1, ...chat, title, updated, deleted, messages };
}

/** Fetch a chat, and return a copy of it, or nothing if the server has none. */
export async function get(id) {
  const before = wholes.get(id);
  const stored = await ask("get-chat", { id }).catch(unlessMissing);
  const chat = stored && (await opened(stored));
  if (wholes.get(id) === before) learn(id, chat); // Otherwise another tab's word is newer.
  return load(id);
}

/** Catch up with the server's list, and with each chat that has been fetched. */
export async function refresh() {
  const before = new Map(summaries);
  // The list is older than what another tab has said while it was on its way.
  const isOvertaken = (id) => summaries.get(id) !== before.get(id);
  const gone = new Set(summaries.keys());
  const changed = [];
  try {
    for (const summary of (await ask("list-chats", {})).data) {
      const { id, revision } = summary;
      gone.delete(id);
      if (isOvertaken(id) || summaries.get(id)?.revision === revision) continue;
      if (wholes.has(id)) await get(id);
      else summaries.set(id, summary);
      changed.push(id);
    }
    for (const id of gone) {
      if (isOvertaken(id)) continue;
      learn(id, undefined);
      changed.push(id);
    }
  } finally {
    if (changed.length) tell(changed);
  }
}

/** Return the ids of the chats that have all the words of a text. */
export async function search(text) {
  const { data } = await ask("list-chats", { search: text.slice(0, MAX_SEARCH).toWellFormed() });
  return new Set(data.map((summary) => summary.id));
}

// The server takes no half characters, such as a pasted text may end in.
const wellFormed = (name, value) => (typeof value === "string" ? value.toWellFormed() : value);

/** Store a chat in place of `revision`. Return it as stored, or nothing if that is outdated. */
export async function put(chat, revision) {
  const { id } = chat;
  const sent = JSON.parse(JSON.stringify({ ...chat, revision }, wellFormed));
  try {
    share(id, { ...sent, ...(await ask("put-chat", { id, chat: sent }, UPLOAD_MS)) });
    return load(id);
  } catch (error) {
    if (error.status?.code !== "conflict") throw error;
  }
}

export const filesOf = (chat) => inAllVersions(chat.messages).flatMap((message) => message.files ?? []);

/** Upload those of a stored chat's attachments that the server lacks. */
export async function putAttachments(chat) {
  const { id } = chat;
  const attached = filesOf(chat);
  if (!attached.length) return;
  const stored = new Set((await ask("list-attachments", { id })).data.map((each) => each.id));
  for (const file of attached) {
    if (stored.has(file.id)) continue;
    const data = await files.find(file.id);
    if (data === undefined) continue; // The device that has it is still to upload it.
    await ask("put-attachment", { id, attachment: file.id, data: data.toWellFormed() }, UPLOAD_MS);
    stored.add(file.id);
    attachments.set(file.id, data);
  }
}

/** Delete a chat and its attachments for good. */
export async function remove(id) {
  await ask("delete-chat", { id }).catch(unlessMissing);
  share(id, undefined);
}

/** Return an attachment from any fetched chat that has it. */
async function getAttachment(attachment) {
  for (const chat of wholes.values()) {
    if (attachments.has(attachment)) break;
    if (!filesOf(chat).some((file) => file.id === attachment)) continue;
    const found = await ask("get-attachment", { id: chat.id, attachment }, UPLOAD_MS).catch(unlessMissing);
    if (found) attachments.set(attachment, found.data);
  }
  return attachments.get(attachment);
}

if (person) files.findElsewhere = getAttachment;
