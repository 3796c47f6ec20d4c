// What the browser keeps besides conversations: whatever was typed, and attached files.
import { newId, toast } from "./dom.js";

const PREFIX = "corral.v1.kept.";
const DAY = 86_400_000;

/** Store a value as JSON. Return whether there was room, and say so if not. */
export function write(storage, key, value) {
  try {
    storage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    toast("This browser's storage is full, so new text stays only in this tab. Delete old chats for good.");
    return false;
  }
}

/** The JSON of the values for which even this tab's own storage had no room. */
const unsaved = new Map();
addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});

/** Values that outlast a reload. A tab reads its own, and a new tab those that were set last. */
export const kept = {
  get(name) {
    const own = unsaved.get(name) ?? sessionStorage.getItem(PREFIX + name);
    return own === null ? kept.latest(name) : JSON.parse(own);
  },

  /** Return the value that any tab has set last. */
  latest: (name) => JSON.parse(localStorage.getItem(PREFIX + name)),

  set(name, value) {
    if (write(sessionStorage, PREFIX + name, value)) unsaved.delete(name);
    else unsaved.set(name, JSON.stringify(value));
    write(localStorage, PREFIX + name, value);
  },

  remove(name) {
    unsaved.delete(name);
    sessionStorage.removeItem(PREFIX + name);
    localStorage.removeItem(PREFIX + name);
  },
};

/** What is typed and not yet sent, as {content, files}, under a name for each conversation. */
export const drafts = {
  get: (name) => kept.get(`draft.${name}`) ?? { content: "", files: [] },

  set(name, draft) {
    if (draft.content || draft.files.length) kept.set(`draft.${name}`, draft);
    else kept.remove(`draft.${name}`);
  },
};

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("corral.v1.files");
  opening.onupgradeneeded = () => opening.result.createObjectStore("files");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, query) {
  const transaction = (await database).transaction("files", mode);
  const request = query(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(new Error("This browser has no room for the file."));
  });
}

/** Attached files, as text or data URLs. They are in IndexedDB, as one photo fills localStorage. */
export const files = {
  /** Store a file, and return what a message keeps of it. `kind` is "image" or "text". */
  async add(name, kind, data) {
    const id = `${Date.now()}-${newId()}`;
    await transact("readwrite", (store) => store.put(data, id));
    return { id, name, kind };
  },

  async read({ id, name }) {
    const data = await transact("readonly", (store) => store.get(id));
    if (data === undefined) throw new Error(`This browser no longer has ${name}. Edit its message.`);
    return data;
  },

  /** Remove the files that nothing refers to. A new one may be in another tab's draft. */
  async removeUnused() {
    const stored = [...Object.values(localStorage), ...Object.values(sessionStorage)].join();
    for (const id of await transact("readonly", (store) => store.getAllKeys())) {
      if (parseInt(id) < Date.now() - DAY && !stored.includes(id)) {
        await transact("readwrite", (store) => store.delete(id));
      }
    }
  },
};
