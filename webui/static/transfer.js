// Exports conversations with their messages as the API takes them, and imports those files.
import * as conversations from "./conversations.js";
import { h } from "./dom.js";
import { contentOf, fromContent } from "./messages.js";
import { readText } from "./server.js";
import { DEFAULTS, OUTPUTS } from "./settings.js";

const VERSION = 1;

async function exportedMessage(message) {
  return { role: message.role, content: await contentOf(message), reasoning_content: message.reasoning_content };
}

/** Return the messages as the API takes them, and what else is known of them by their indices. */
async function exportedThread(thread) {
  const verbatim = thread.flatMap((message, at) => (message.verbatim ? [at] : []));
  const versions = [];
  for (const [at, { others, position }] of thread.entries()) {
    if (others?.length) versions.push({ at, position, others: await Promise.all(others.map(exportedThread)) });
  }
  return { messages: await Promise.all(thread.map(exportedMessage)), verbatim, versions };
}

async function exported(chat) {
  const { system, ...settings } = { ...DEFAULTS, ...chat.settings };
  const { messages, ...details } = await exportedThread(chat.messages);
  if (system) messages.unshift({ role: "system", content: system });
  const corral = { version: VERSION, title: conversations.titleOf(chat), settings, ...details };
  return { model: chat.model, messages, corral };
}

/** Save one conversation as a JSON object, or a list of them as a JSON list. */
export async function download(chats) {
  const isList = Array.isArray(chats);
  const json = JSON.stringify(await (isList ? Promise.all(chats.map(exported)) : exported(chats)), null, 2);
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  h("a", { href, download: isList ? "chats.json" : "chat.json" }).click();
}

const isText = (value) => typeof value === "string";

function isPart(part) {
  if (part?.image_url) return /^data:image\//.test(part.image_url.url);
  return part?.file ? isText(part.file.file_data) && isText(part.file.filename ?? "") : isText(part?.text);
}

/** Return what keeps a value from being imported, if anything. */
function problemOf(chat) {
  if (!Array.isArray(chat?.messages)) return "it has no list of messages";
  if (chat.corral?.version > VERSION) return "it is from a newer Corral";
  for (const [at, message] of chat.messages.entries()) {
    const { role, content, tool_calls: calls } = message ?? {};
    const isFirstSystem = role === "system" && at === 0;
    if (!(isFirstSystem || role === "user" || role === "assistant") || calls?.length) {
      return `message ${at + 1} is not a user's text, an answer without tool calls, or a first system prompt`;
    }
    if (!(isText(content) || (role === "user" && Array.isArray(content) && content.every(isPart)))) {
      return `message ${at + 1} holds something other than text and embedded images`;
    }
  }
  const turns = chat.messages.filter((message) => message.role !== "system");
  const versions = chat.corral?.versions ?? [];
  if (!(Array.isArray(versions) && versions.every((each) => areVersions(each, turns)))) {
    return "the other versions of a message are damaged";
  }
}

function areVersions(entry, turns) {
  const { at, position, others } = entry ?? {};
  if (!(Number.isInteger(at) && turns[at] && Array.isArray(others))) return false;
  const isThread = (other) =>
    other?.messages?.[0]?.role === turns[at].role && !problemOf({ messages: other.messages, corral: other });
  return Number.isInteger(position) && position >= 0 && position <= others.length && others.every(isThread);
}

/** The reverse of `exportedThread`. */
async function importedThread({ messages, verbatim, versions }) {
  const turns = messages.map(async ({ role, content, reasoning_content: reasoning }, at) => ({
    role,
    ...(await fromContent(content)),
    ...(isText(reasoning) && { reasoning_content: reasoning }),
    ...(verbatim?.includes?.(at) && { verbatim: true }),
  }));
  const thread = await Promise.all(turns);
  for (const { at, position, others } of versions ?? []) {
    Object.assign(thread[at], { position, others: await Promise.all(others.map(importedThread)) });
  }
  return thread;
}

async function imported({ model, messages, corral }) {
  const system = messages[0]?.role === "system" ? messages.shift().content : "";
  const settings = { ...DEFAULTS, system };
  for (const name in DEFAULTS) settings[name] = String(corral?.settings?.[name] ?? settings[name]);
  if (!Object.hasOwn(OUTPUTS, settings.output)) settings.output = DEFAULTS.output;
  const title = isText(corral?.title) ? corral.title : undefined;
  const chat = conversations.blank(isText(model) ? model : undefined);
  return { ...chat, title, settings, messages: await importedThread({ ...corral, messages }) };
}

/** Return the conversations in a file: one, a list of them, or a bare list of messages. */
export async function read(file) {
  const text = await readText(file);
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`${file.name} is not JSON: ${error.message}.`);
  }
  const chats = !Array.isArray(value) ? [value] : value[0]?.role ? [{ messages: value }] : value;
  if (!chats.length) throw new Error(`${file.name} holds no conversation.`);
  for (const [at, chat] of chats.entries()) {
    const problem = problemOf(chat);
    if (problem) throw new Error(`${file.name} was not imported. In conversation ${at + 1}, ${problem}.`);
  }
  return Promise.all(chats.map(imported));
}
