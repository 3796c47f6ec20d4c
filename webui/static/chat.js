// The Chat tab. It owns the open conversation, and the answers that are coming in any of them.
import { newAnswer, receive } from "./answer.js";
import { Composer } from "./composer.js";
import * as conversations from "./conversations.js";
import { h, iconButton, toast } from "./dom.js";
import { editor } from "./editor.js";
import { withTail, withVersion } from "./messages.js";
import { Meter } from "./meter.js";
import { ModelPicker } from "./picker.js";
import { SettingsForm } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { drafts, kept } from "./storage.js";
import { Transcript } from "./transcript.js";
import { download } from "./transfer.js";

const SAVE_MS = 1000;

export function mount(element) {
  const tab = new ChatTab();
  element.append(tab.node);
  tab.composer.box.focus();
}

class ChatTab {
  /** The controller that stops the answer, for each conversation that is getting one. */
  running = new Map();

  constructor() {
    this.#build();
    conversations.emptyOldTrash();
    const last = conversations.load(kept.get("open"));
    const chat = last && !last.deleted ? last : conversations.all().find((each) => !each.deleted);
    this.open(chat && kept.get("open") !== "" ? chat : conversations.blank(kept.get("model")));
    conversations.watch((id) => this.followOtherTab(id));
    addEventListener("pagehide", () => this.running.forEach((_, each) => this.save(each)));
  }

  #build() {
    this.sidebar = new Sidebar({
      onNew: () => {
        this.open(conversations.blank(this.picker.value));
        this.composer.box.focus();
      },
      onOpen: (id) => this.open(this.find(id)),
      onAmend: (id, changes) => this.amend(id, changes),
    });
    this.picker = new ModelPicker("Model", (model, isChosen) => {
      if (isChosen) {
        kept.set("model", model);
        this.change({ model });
      }
      this.measure();
    });
    this.settings = new SettingsForm((settings) => this.change({ settings }));
    this.transcript = new Transcript("Conversation", "Ask anything. Chats are kept in this browser only.", {
      onRetry: (at) => this.retry(at),
      onEdit: (at) => this.beginEdit(at),
      onVersion: (at, position) => {
        if (this.closeEdit()) this.change({ messages: withVersion(this.chat.messages, at, position) });
      },
    });
    this.composer = new Composer({
      label: "Message",
      placeholder: "Write a message",
      onSend: (question) => this.send(question),
      onStop: () => this.running.get(this.chat)?.abort(),
      onChange: () => {
        // A draft needs a stored conversation to be found in again.
        if (!conversations.isStored(this.chat.id)) this.save(this.chat);
        else if (!this.chat.messages.length) this.sidebar.show(); // The draft is its title.
        this.measure();
      },
    });
    this.meter = new Meter();

    const toggle = (name) => () => this.node.classList.toggle(name);
    const bar = h(
      "header.chat-bar",
      {},
      iconButton("menu", "Show or hide the chats", toggle("list-toggled")),
      this.picker.node,
      iconButton("export", "Export", () => download(this.chat).catch((error) => toast(error.message))),
      iconButton("settings", "Settings", toggle("with-settings")),
    );
    const middle = h("div.chat-main", {}, bar, this.transcript.node, this.composer.node, this.meter.node);
    const title = h("h2.heading", {}, "This chat's settings", iconButton("close", "Close", toggle("with-settings")));
    const shade = h("div.shade", { onclick: () => this.node.classList.remove("list-toggled", "with-settings") });
    const aside = h("aside.chat-settings", {}, title, this.settings.node);
    this.node = h("div.chat.fills-tab", {}, this.sidebar.node, middle, aside, shade);
    this.composer.takeDrops(middle);
  }

  find(id) {
    const inUse = [this.chat, ...this.running.keys()].find((chat) => chat.id === id);
    return inUse ?? conversations.load(id);
  }

  open(chat) {
    if (this.chat && this.chat !== chat && isEmpty(this.chat)) conversations.remove(this.chat.id);
    this.chat = chat;
    kept.set("open", conversations.isStored(chat.id) ? chat.id : "");
    if (matchMedia("(max-width: 800px)").matches) this.node.classList.remove("list-toggled");
    this.composer.open(chat.id);
    this.draw();
    this.transcript.follow();
  }

  followOtherTab(id) {
    const theirs = id === this.chat.id && conversations.load(id);
    if (theirs?.deleted) {
      toast("Another tab has moved this chat to Deleted.");
      this.amend(id, { deleted: theirs.deleted });
    } else if (theirs && !this.running.has(this.chat)) {
      this.chat = theirs;
      this.draw();
    } else {
      this.sidebar.show();
    }
  }

  draw() {
    const { chat } = this;
    const [isBusy, edit] = [this.running.has(chat), kept.get(`edit.${chat.id}`)];
    this.picker.value = chat.model ?? kept.get("model");
    this.settings.show(chat.settings);
    this.composer.isBusy = isBusy;
    const replacing = edit && chat.messages[edit.at] ? { [edit.at]: this.editorFor(edit) } : {};
    this.transcript.show(chat.messages, { isBusy, replacing });
    this.sidebar.show(chat.id);
    this.measure();
  }

  measure() {
    const messages = [...this.chat.messages, { role: "user", ...this.composer.draft }];
    this.meter.measure({ model: this.picker.value, settings: this.chat.settings, messages });
  }

  save(chat) {
    const [id, isNew] = [chat.id, !conversations.isStored(chat.id)];
    conversations.save(chat);
    if (chat !== this.chat) return;
    if (chat.id !== id) {
      drafts.set(chat.id, this.composer.draft);
      this.composer.open(chat.id);
    }
    kept.set("open", chat.id);
    if (isNew) this.sidebar.show(chat.id);
  }

  change(changes) {
    this.save(Object.assign(this.chat, { model: this.picker.value || undefined }, changes));
    if (changes.messages) this.draw();
    else this.measure();
  }

  amend(id, changes) {
    const chat = Object.assign(this.find(id) ?? {}, changes);
    conversations.amend(id, changes);
    if (chat.deleted) this.running.get(chat)?.abort();
    if (chat.deleted && chat === this.chat) this.open(conversations.blank(this.picker.value));
    else this.sidebar.show();
  }

  send(question) {
    this.ask(this.chat.messages.length, [question], (chat) => this.composer.giveBack(chat.id, question));
  }

  retry(at) {
    const isQuestion = this.chat.messages[at].role === "user";
    if (this.closeEdit()) this.ask(isQuestion ? at + 1 : at, []);
  }

  /** Close an edit that has changed nothing, and return whether none is open now. */
  closeEdit() {
    const edit = kept.get(`edit.${this.chat.id}`);
    const { content, files = [] } = this.chat.messages[edit?.at] ?? edit ?? {};
    const isChanged = edit && (edit.content !== content || edit.files.length !== files.length);
    if (isChanged) {
      this.draw(); // Another tab may have begun it.
      this.composer.say("Finish or cancel the edit that is open first.");
    } else {
      kept.remove(`edit.${this.chat.id}`);
    }
    return !isChanged;
  }

  beginEdit(at) {
    const { content, files = [] } = this.chat.messages[at];
    if (this.closeEdit()) kept.set(`edit.${this.chat.id}`, { at, content, files });
    this.draw();
    this.node.querySelector(".editor textarea").focus();
  }

  editorFor(edit) {
    const { messages, id } = this.chat;
    const { role, verbatim, model } = messages[edit.at];
    const onDone = () => {
      if (this.running.has(this.chat)) return;
      kept.remove(`edit.${id}`);
      const edited = { role, content: edit.content, files: edit.files };
      if (role === "user") return this.ask(edit.at, [edited], (chat) => kept.set(`edit.${chat.id}`, edit));
      const tail = [{ ...edited, verbatim, model, figures: "edited" }, ...messages.slice(edit.at + 1)];
      this.change({ messages: withTail(messages, edit.at, tail) });
    };
    return editor(edit, {
      verb: role === "user" ? "Send" : "Save",
      onDone,
      onChange: () => kept.set(`edit.${id}`, edit),
      onCancel: () => {
        kept.remove(`edit.${id}`);
        this.draw();
      },
    });
  }

  /**
   * Put `questions` and a new answer in place of the messages from `at` on.
   * If no answer comes, the conversation goes back to what it was, and `giveBack` is called.
   */
  async ask(at, questions, giveBack = () => {}) {
    const { chat } = this;
    const [before, answer, stopper] = [chat.messages, newAnswer(this.picker.value), new AbortController()];
    this.running.set(chat, stopper);
    this.composer.say("");
    this.change({ messages: withTail(before, at, [...questions, answer]) });
    this.transcript.follow();

    let saved = Date.now();
    const isAnswered = await receive(answer, chat.messages, {
      route: "answer",
      request: { model: chat.model, settings: chat.settings },
      signal: stopper.signal,
      onFrame: () => {
        if (Date.now() < saved + SAVE_MS) return;
        this.save(chat);
        saved = Date.now();
      },
    });
    this.running.delete(chat);
    if (!isAnswered) chat.messages = before;
    this.save(chat);
    if (!isAnswered) giveBack(chat);
    if (chat === this.chat) this.draw();
    if (isAnswered || !answer.error) return;
    if (chat === this.chat) this.composer.say(answer.error);
    else toast(`"${conversations.titleOf(chat)}" got no answer. ${answer.error}`);
  }
}

function isEmpty(chat) {
  const { content, files } = drafts.get(chat.id);
  return !(chat.messages.length || content || files.length || chat.settings || chat.title);
}
