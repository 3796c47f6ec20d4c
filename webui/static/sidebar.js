// The list of conversations, with search, renaming, the trash, import and export.
import * as conversations from "./conversations.js";
import { button, filePicker, fill, h, iconButton, toast } from "./dom.js";
import { inAllVersions } from "./messages.js";
import { person } from "./person.js";
import * as remote from "./remote.js";
import { drafts, kept } from "./storage.js";
import * as sync from "./sync.js";
import { download, read } from "./transfer.js";

const SEARCH_PAUSE_MS = 200;
// The server holds more chats than could be drawn again at each key press.
const ROWS_AT_ONCE = person ? 200 : Infinity;

export class Sidebar {
  #openId;
  #rowCount = ROWS_AT_ONCE;
  #searchTimer;
  /** The ids of the chats that the server has found for the last search. */
  #foundRemotely = new Set();

  /** `onAmend(id, changes)` renames, deletes or restores a conversation. */
  constructor({ onNew, onOpen, onAmend }) {
    Object.assign(this, { onNew, onOpen, onAmend });
    this.search = h("input.field", { type: "search", placeholder: "Search", ariaLabel: "Search chats" });
    this.search.oninput = () => (person ? this.#searchSoon() : this.show());
    this.list = h("ul.chats");
    this.deleted = h("ul.chats");
    const note = h("p.remark", {}, `These go for good after ${conversations.DAYS_IN_TRASH} days.`);
    this.trash = h("details.trash", {}, h("summary", {}, "Deleted"), note, this.deleted);
    const importer = filePicker(button("Import"), (files) => this.#import(files), { accept: ".json" });
    const exportAll = () =>
      sync
        .allWhole()
        .then(download)
        .catch((error) => toast(error.message));
    this.offer = h("div.offer");
    this.node = h(
      "nav.chat-list",
      { ariaLabel: "Conversations" },
      button("New chat", onNew, "primary"),
      this.offer,
      this.search,
      h("div.lists", {}, this.list, this.trash),
      h("div.buttons", {}, importer, button("Export all", exportAll)),
    );
  }

  show(openId = this.#openId) {
    this.#openId = openId;
    if (this.list.querySelector("input")) return; // A new list would end the renaming.
    const words = folded(this.search.value).split(/\s+/).filter(Boolean);
    const isFound = (chat) => !words.length || this.#foundRemotely.has(chat.id) || mentions(chat, words);
    const found = conversations.all().filter(isFound);
    const [live, deleted] = [false, true].map((is) => found.filter((chat) => Boolean(chat.deleted) === is));
    const none = h("li.remark", {}, words.length ? "No chat has these words." : "There are no chats yet.");
    fill(this.list, live.length ? this.#rows(live, (chat) => this.#row(chat)) : none);
    fill(this.deleted, this.#rows(deleted, (chat) => this.#deletedRow(chat)));
    this.trash.hidden = !deleted.length;
    this.#drawOffer();
  }

  #rows(chats, draw) {
    const showMore = () => {
      this.#rowCount += ROWS_AT_ONCE;
      this.show();
    };
    const more = chats.length > this.#rowCount && h("li", {}, button("Show more", showMore));
    return [...chats.slice(0, this.#rowCount).map(draw), more];
  }

  /** Have the server search too, as most chats have not been fetched. */
  #searchSoon() {
    const text = this.search.value;
    const search = async () => {
      const found = text.trim() ? await remote.search(text).catch((error) => toast(error.message)) : undefined;
      if (text !== this.search.value) return;
      this.#foundRemotely = found ?? new Set();
      this.show();
    };
    clearTimeout(this.#searchTimer);
    this.#searchTimer = setTimeout(search, text.trim() ? SEARCH_PAUSE_MS : 0);
  }

  /** Offer to bring in the chats that this browser holds from before the sign-in. */
  #drawOffer() {
    const count = kept.get("offer-declined") ? 0 : sync.inBrowser().length;
    this.offer.hidden = !count;
    if (!count || this.offer.dataset.count === String(count)) return;
    this.offer.dataset.count = count;
    const accept = button("Bring in", async () => {
      accept.disabled = true;
      await sync.bringIn().catch((error) => toast(`Not every chat was brought in. ${error.message}`));
      accept.disabled = false;
      this.show();
    });
    const decline = button("Not now", () => {
      kept.set("offer-declined", true);
      this.show();
    });
    const text = `This browser holds ${count} ${count === 1 ? "chat" : "chats"} from before you signed in.`;
    fill(this.offer, h("p.remark", {}, text), h("div.buttons", {}, accept, decline));
  }

  #row(chat) {
    const title = conversations.titleOf(chat);
    const opener = h("button.title", { title, onclick: () => this.onOpen(chat.id) }, title);
    if (chat.id === this.#openId) opener.ariaCurrent = "true";
    const remove = () => {
      // First, so that a word about full storage takes its place.
      toast("The chat was deleted.", { undo: () => this.#restore(chat), subject: chat.id });
      this.onAmend(chat.id, { deleted: Date.now() });
      // An empty chat is not kept, and a new one is as good.
      if (!conversations.isStored(chat.id)) toast("The chat was deleted.", { undo: this.onNew });
    };
    const row = h(
      "li",
      {},
      opener,
      iconButton("edit", "Rename", () => this.#rename(chat, row, title)),
      iconButton("trash", "Delete", remove),
    );
    return row;
  }

  #deletedRow(chat) {
    const title = conversations.titleOf(chat);
    const removeForGood = async () => {
      if (!confirm(`Delete "${title}" for good?`)) return;
      await sync.removeForGood(chat.id).catch((error) => toast(`The chat was not deleted. ${error.message}`));
      this.show();
    };
    return h(
      "li",
      {},
      h("span.title", { title }, title),
      iconButton("restore", "Restore", () => this.#restore(chat)),
      iconButton("trash", "Delete for good", removeForGood),
    );
  }

  #restore({ id }) {
    sync.withWhole(id, () => {
      this.onAmend(id, { deleted: undefined });
      this.onOpen(id);
    });
  }

  #rename(chat, row, title) {
    const box = h("input.field", { value: title, ariaLabel: "Title" });
    box.onblur = () => {
      box.onblur = null;
      box.remove();
      this.onAmend(chat.id, box.value === title ? {} : { title: box.value.trim() });
    };
    box.onkeydown = ({ key, isComposing }) => {
      if (key === "Escape") box.value = title;
      if (key === "Escape" || (key === "Enter" && !isComposing)) box.blur();
    };
    fill(row, box);
    box.focus();
    box.select();
  }

  async #import(files) {
    const problems = [];
    for (const file of files) {
      try {
        // The file's first is saved last, and so stands at the top.
        for (const chat of (await read(file)).reverse()) {
          conversations.save(chat);
          this.onOpen(chat.id);
        }
      } catch (error) {
        problems.push(error.message);
      }
    }
    if (problems.length) toast(problems.join(" "));
  }
}

const folded = (text) => text.normalize("NFC").toLowerCase();

function mentions(chat, words) {
  const texts = [conversations.titleOf(chat), chat.settings?.system];
  for (const { content, files = [] } of [...inAllVersions(chat.messages), drafts.get(chat.id)]) {
    texts.push(content, ...files.map((file) => file.name));
  }
  const text = folded(texts.join("\n"));
  return words.every((word) => text.includes(word));
}
