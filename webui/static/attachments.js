// Reads the files that are attached to a message, and shows them.
import { h, iconButton } from "./dom.js";
import { readText, retryAfter, transcribe } from "./server.js";
import { files } from "./storage.js";

const MAX_MEGABYTES = 20;

// The gateway reads these, or says in which format to save them.
const DOCUMENT = /\.(pdf|doc[xm]?|dot[xm]|xls[xmb]?|ods|odt|pptx?|rtf)$/i;
// Browsers label TypeScript as video, and have no label for some recordings.
const RECORDING = /\.(3gp|aac|ac3|aiff?|amr|au|avi|caf|flac|flv|m4[abv]|mk[av]|mov|mp[34]|mpe?g|mpga|og[agv]|opus|wav|web[am]|wm[av])$/i;

export const isRecording = (file) => RECORDING.test(file.name);

/** Store an image, a document, a text file or a recording's transcript, and return what a message keeps of it. */
export async function attach(file) {
  if (isRecording(file) && file.size) return files.add(file.name, "text", await transcribe(file));
  if (file.size > MAX_MEGABYTES * 2 ** 20) {
    throw new Error(`${file.name} is too large to attach. The limit is ${MAX_MEGABYTES} MB.`);
  }
  if (!file.size) throw new Error(`${file.name} is empty.`);
  if (file.type.startsWith("image/") && file.type !== "image/svg+xml") {
    return files.add(file.name, "image", await dataUrl(file));
  }
  if (DOCUMENT.test(file.name) || file.type === "application/pdf") {
    return files.add(file.name, "document", await dataUrl(file));
  }
  return files.add(file.name, "text", await readText(file));
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

async function showImage(image, file) {
  try {
    image.src = await files.read(file);
  } catch (error) {
    retryAfter(error, () => image.isConnected && showImage(image, file));
  }
}

/** Return the element that lists files. With `onRemove`, each has a button for that. */
export function fileList(attached = [], onRemove = undefined) {
  const items = attached.map((file) => {
    const shown = file.kind === "image" ? h("img", { alt: file.name }) : h("span", {}, file.name);
    if (file.kind === "image") showImage(shown, file);
    const remover = onRemove && iconButton("close", `Remove ${file.name}`, () => onRemove(file));
    return h("div.attachment", {}, shown, remover);
  });
  return h("div.attachments", { hidden: !items.length }, items);
}
