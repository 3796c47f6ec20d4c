// What the browser keeps besides conversations: whatever was typed, and attached files.
import { newId, toast } from "./dom.js";
import * as visitor from "./person.js";

const PREFIX = `${visitor.PREFIX}kept.`;
// A person's files have their prefix before the id. Those from before any sign-in have none.
const FILE_PREFIX = visitor.person && visitor.PREFIX;
const DAY = 86_400_000;

/** Store a value as JSON. Return whether there was room, and say so if not. */
export function write(storage, key, value) {
  if (visitor.isLeaving && visitor.isLeftOver(key)) return true;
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
  if (unsaved.size && !visitor.isLeaving) event.preventDefault();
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

const getFile = (key) => transact("readonly", (store) => store.get(key));

const putFile = (id, data) => transact("readwrite", (store) => store.put(data, FILE_PREFIX + id));

/** Attached files, as text or data URLs. They are in IndexedDB, as one photo fills localStorage. */
export const files = {
  /** Store a file, and return what a message keeps of it. `kind` is "image", "document" or "text". */
  async add(name, kind, data) {
    const id = `${Date.now()}-${newId()}`;
    await putFile(id, data);
    return { id, name, kind };
  },

  /** Return a file's data, or nothing if neither this browser nor the server has it. */
  find: async (id) => (await getFile(FILE_PREFIX + id)) ?? files.findElsewhere?.(id),

  async read({ id, name }) {
    const data = await files.find(id);
    if (data !== undefined) return data;
    const cause = visitor.person ? `${name} has not reached the server.` : `This browser no longer has ${name}.`;
    throw Object.assign(new Error(`${cause} Edit its message.`), { isPassing: Boolean(visitor.person) });
  },

  /** Give the person a copy of files that were attached before anyone signed in. */
  async copyFromBrowser(attached) {
    for (const { id } of attached) {
      const data = await getFile(id);
      if (data !== undefined) await putFile(id, data);
    }
  },

  /**
   * Remove the files of people who have left, and those that nothing refers to.
   * A new one may be in another tab's draft, so it goes only if it is among the `released`.
   */
  async removeUnused(released = [], prefix = FILE_PREFIX) {
    const isOurs = ([key]) => visitor.isPersonal(key) === Boolean(prefix);
    const entries = [...Object.entries(localStorage), ...Object.entries(sessionStorage)];
    const stored = entries.filter(isOurs).join();
    const isUnused = (id) =>
      (parseInt(id) < Date.now() - DAY || released.some((file) => file.id === id)) && !stored.includes(id);
    for (const key of await transact("readonly", (store) => store.getAllKeys())) {
      if (visitor.isLeftOver(key) || (key.startsWith(prefix) && isUnused(key.slice(prefix.length)))) {
        await transact("readwrite", (store) => store.delete(key));
      }
    }
  },
};
