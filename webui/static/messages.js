// A conversation's messages: their earlier versions, and the form that the API takes.
//
// A message is {role, content}, and may have `files`. An answer may also have reasoning_content,
// model, figures, error, and verbatim if it is data. A message that was edited or retried holds its
// other versions in `others`, each with all that followed it, and its place among them in `position`.
import { files } from "./storage.js";

export const hasText = (message) => Boolean(message.content || message.reasoning_content);

/** Return every version of the messages from `at` on, in their order. */
function versions(messages, at) {
  const { others = [], position = 0 } = messages[at];
  return others.toSpliced(position, 0, messages.slice(at));
}

/** Return the messages, and those of all their other versions. */
export const inAllVersions = (messages) =>
  messages.flatMap((message) => [message, ...(message.others ?? []).flatMap(inAllVersions)]);

function choose(messages, at, tails, position) {
  const bare = tails.map(([{ others, position, ...head }, ...rest]) => [head, ...rest]);
  const [head, ...rest] = tails[position];
  Object.assign(head, { others: bare.toSpliced(position, 1), position });
  return [...messages.slice(0, at), head, ...rest];
}

/** Return the messages with another version of the one at `at`. */
export const withVersion = (messages, at, position) =>
  choose(messages, at, versions(messages, at), position);

/** Return the messages with `tail` from `at` on. What stood there stays, as an earlier version. */
export function withTail(messages, at, tail) {
  if (at === messages.length) return [...messages, ...tail];
  const tails = [...versions(messages, at), tail];
  return choose(messages, at, tails, tails.length - 1);
}

const FILE = /^<file name=(".*")>\n([^]*)\n<\/file>$/;

async function partOf(file) {
  const data = await files.read(file);
  if (file.kind === "image") return { type: "image_url", image_url: { url: data } };
  if (file.kind === "document") return { type: "file", file: { filename: file.name, file_data: data } };
  return { type: "text", text: `<file name=${JSON.stringify(file.name)}>\n${data}\n</file>` };
}

/** Return a message's content as the API takes it: its files first, and then its text. */
export async function contentOf({ content, files = [] }) {
  if (!files.length) return content;
  const parts = await Promise.all(files.map(partOf));
  return content ? [...parts, { type: "text", text: content }] : parts;
}

/** The reverse of `contentOf`. It stores the files. */
export async function fromContent(content) {
  if (typeof content === "string") return { content };
  const [texts, attached] = [[], []];
  for (const { text, image_url: image, file: document } of content) {
    const file = text?.match(FILE);
    if (image) attached.push(await files.add("image", "image", image.url));
    else if (document) attached.push(await files.add(document.filename ?? "file", "document", document.file_data));
    else if (file) attached.push(await files.add(JSON.parse(file[1]), "text", file[2]));
    else texts.push(text);
  }
  return { content: texts.join("\n"), files: attached };
}

/** Return the messages to send. An answer that never began is left out. */
export const forRequest = (messages) =>
  Promise.all(
    messages
      .filter((message) => message.role !== "assistant" || message.content)
      .map(async (message) => ({ role: message.role, content: await contentOf(message) })),
  );
