// The Chat tab. It owns the open conversation, and the answers that are coming in any of them.
import { carryOver, newAnswer, receive } from "./answer.js";
import { Composer } from "./composer.js";
import * as conversations from "./conversations.js";
import { h, iconButton, toast } from "./dom.js";
import { editor } from "./editor.js";
import * as leases from "./leases.js";
import { withTail, withVersion } from "./messages.js";
import { Meter } from "./meter.js";
import { person } from "./person.js";
import { ModelPicker } from "./picker.js";
import { SettingsForm } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { drafts, kept } from "./storage.js";
import * as sync from "./sync.js";
import { Transcript } from "./transcript.js";
import { download } from "./transfer.js";

const WHERE_KEPT = person ? "Your chats are kept on the server, for you alone." : "Chats are kept in this browser only.";

export function mount(element) {
  const tab = new ChatTab();
  element.append(tab.node);
  tab.composer.box.focus();
}

class ChatTab {
  /** The controller that stops the answer, for each conversation that is getting one. */
  running = new Map();
  /** The open editor, as {edit, role, node}. */
  #editing;
  #isAnsweredElsewhere = false;
  /** The id of the conversation that was asked for last. An earlier one may arrive after it. */
  #wanted;

  constructor() {
    this.#build();
    sync.emptyOldTrash().then(() => this.sidebar.show());
    const chat = conversations.load(conversations.toOpen()?.id);
    if (chat) this.open(chat);
    else this.open(conversations.blank(), kept.get("model"));
    conversations.watch((ids, forkId) => {
      if (forkId) this.followFork(ids[0], forkId);
      else this.followOtherTab(ids.includes(this.chat.id) ? this.chat.id : ids[0]);
    });
    leases.watch(() => {
      if (leases.isElsewhere(this.chat.id) !== this.#isAnsweredElsewhere) this.followOtherTab(this.chat.id);
    });
  }

  get isBusy() {
    return this.running.has(this.chat) || leases.isElsewhere(this.chat.id);
  }

  #build() {
    this.sidebar = new Sidebar({
      onNew: () => {
        this.open(conversations.blank());
        this.composer.box.focus();
      },
      onOpen: (id) => this.openStored(id),
      onAmend: (id, changes) => sync.withWhole(id, () => this.amend(id, changes)),
    });
    this.picker = new ModelPicker("Model", (model, isChosen) => {
      if (isChosen) {
        kept.set("model", model);
        this.change({ model });
      }
      this.measure();
    });
    this.settings = new SettingsForm((settings) => this.change({ settings }));
    this.transcript = new Transcript("Conversation", `Ask anything. ${WHERE_KEPT}`, {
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
      onStop: () => this.stop(),
      onChange: () => {
        // A draft needs a stored conversation to be found in again.
        if (!conversations.isStored(this.chat.id)) this.change({});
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
    const parts = [bar, this.transcript.node, sync.trouble, this.composer.node, this.meter.node];
    const middle = h("div.chat-main", {}, parts);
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

  openStored(id) {
    this.#wanted = id;
    sync.withWhole(id, () => {
      if (this.#wanted !== id) return;
      const chat = this.find(id);
      if (chat) return this.open(chat);
      toast("That chat has been deleted for good.");
      this.sidebar.show();
    });
  }

  /** Show a conversation. A new one without a model gets `suggested`, if that can be used. */
  open(chat, suggested = this.picker.value || kept.get("model")) {
    if (this.chat && this.chat !== chat && isEmpty(this.chat)) conversations.remove(this.chat.id);
    this.chat = chat;
    this.#wanted = chat.id;
    if (!chat.model || isEmpty(chat)) {
      this.picker.suggest(chat.model ?? suggested);
      chat.model = undefined;
    }
    kept.set("open", conversations.isStored(chat.id) ? chat.id : "");
    if (matchMedia("(max-width: 800px)").matches) this.node.classList.remove("list-toggled");
    this.composer.open(chat.id);
    this.draw();
    this.transcript.follow();
  }

  followOtherTab(id) {
    const theirs = id === this.chat.id && conversations.load(id);
    if (theirs?.deleted) {
      toast(`Another ${person ? "tab or device" : "tab"} has moved this chat to Deleted.`);
      this.amend(id, { deleted: theirs.deleted });
      return;
    }
    if (theirs && this.running.has(this.chat)) {
      // If it has gone on with the chat, its choices belong to its own version.
      if (theirs.updated !== this.chat.updated) return this.sidebar.show();
      Object.assign(this.chat, { model: theirs.model, settings: theirs.settings });
    } else if (theirs) {
      this.chat = { ...theirs, messages: carryOver(this.chat.messages, theirs.messages) };
    }
    if (id === this.chat.id) this.draw();
    else this.sidebar.show();
  }

  /** Go on under the id that our version has got, because another device has gone on with the chat. */
  followFork(id, forkId) {
    for (const chat of [this.chat, ...this.running.keys()]) {
      if (chat.id === id) chat.id = forkId;
    }
    if (this.chat.id === forkId) {
      kept.set("open", forkId);
      this.composer.open(forkId);
    }
    this.draw();
  }

  draw() {
    const { chat, isBusy } = this;
    this.#isAnsweredElsewhere = leases.isElsewhere(chat.id);
    if (chat.model) this.picker.value = chat.model;
    this.settings.show(chat.settings);
    this.composer.isBusy = isBusy;
    this.transcript.show(chat.messages, { isBusy, replacing: this.editors() });
    this.sidebar.show(chat.id);
    this.measure();
  }

  measure() {
    const messages = [...this.chat.messages, { role: "user", ...this.composer.draft }];
    this.meter.measure({ model: this.picker.value, settings: this.chat.settings, messages });
  }

  /** Store a conversation with these changes. It gets a new id if another tab has gone on with it. */
  save(chat, changes) {
    const [id, isNew] = [chat.id, !conversations.isStored(chat.id)];
    conversations.change(chat, changes);
    if (chat !== this.chat) return;
    if (chat.id !== id) {
      const edit = kept.get(`edit.${id}`);
      if (edit) kept.set(`edit.${chat.id}`, edit);
      drafts.set(chat.id, this.composer.draft);
      this.composer.open(chat.id);
    }
    kept.set("open", chat.id);
    if (isNew) this.sidebar.show(chat.id);
  }

  change(changes) {
    this.save(this.chat, { model: this.picker.value || undefined, ...changes });
    if (changes.messages) this.draw();
    else this.measure();
  }

  amend(id, changes) {
    const chat = Object.assign(this.find(id) ?? {}, changes);
    conversations.amend(id, changes);
    if (chat.deleted) this.running.get(chat)?.abort();
    if (chat.deleted && chat === this.chat) this.open(conversations.blank());
    else this.sidebar.show();
  }

  send(question) {
    this.ask(this.chat.messages.length, [question], (chat) => this.composer.giveBack(chat.id, question));
  }

  stop() {
    if (this.running.has(this.chat)) this.running.get(this.chat).abort();
    else leases.stopElsewhere(this.chat.id);
  }

  retry(at) {
    const isQuestion = this.chat.messages[at].role === "user";
    if (this.closeEdit()) this.ask(isQuestion ? at + 1 : at, []);
  }

  hasChanged(edit) {
    const { content, files = [] } = this.chat.messages[edit.at] ?? {};
    return edit.content !== content || edit.files.length !== files.length;
  }

  /** Close an edit that has changed nothing, and return whether none is open now. */
  closeEdit() {
    const edit = kept.get(`edit.${this.chat.id}`);
    const isChanged = edit && this.hasChanged(edit);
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
    this.node.querySelector(".editor textarea")?.focus();
  }

  /** Return the open editor under its message's index. It is the same element while one types. */
  editors() {
    const { messages, id } = this.chat;
    const edit = kept.get(`edit.${id}`);
    const role = messages[edit?.at]?.role;
    if (!role) {
      this.#editing = undefined;
      kept.remove(`edit.${id}`);
      if (edit) this.composer.giveBack(id, edit); // Another tab has taken its message away.
      return {};
    }
    const isShown = role === this.#editing?.role && JSON.stringify(edit) === JSON.stringify(this.#editing.edit);
    if (!isShown) {
      const node = editor(edit, {
        verb: role === "user" ? "Send" : "Save",
        onDone: () => this.finishEdit(edit),
        onChange: () => kept.set(`edit.${this.chat.id}`, edit),
        onCancel: () => this.cancelEdit(edit),
      });
      this.#editing = { edit, role, node };
    }
    return { [edit.at]: this.#editing.node };
  }

  finishEdit(edit) {
    if (this.isBusy) return this.composer.sayBusy();
    const { messages, id } = this.chat;
    const { role, verbatim, model } = messages[edit.at];
    kept.remove(`edit.${id}`);
    const edited = { role, content: edit.content, files: edit.files };
    if (role === "user") return this.ask(edit.at, [edited], (chat) => this.resumeEdit(chat.id, edit));
    const tail = [{ ...edited, verbatim, model, figures: "edited" }, ...messages.slice(edit.at + 1)];
    this.change({ messages: withTail(messages, edit.at, tail) });
  }

  cancelEdit(edit) {
    const { id } = this.chat;
    const undo = () => {
      this.resumeEdit(id, edit);
      this.openStored(id);
    };
    if (this.hasChanged(edit)) toast("The edit was cancelled.", { undo, subject: id });
    kept.remove(`edit.${id}`);
    this.draw();
  }

  /** Open an edit again. If another is open by now, this one's text goes into the draft. */
  resumeEdit(id, edit) {
    if (kept.get(`edit.${id}`)) this.composer.giveBack(id, edit);
    else kept.set(`edit.${id}`, edit);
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
    const lease = new leases.Lease(chat.id, {
      onSave: () => this.save(chat, { messages: chat.messages }),
      onStop: () => stopper.abort(),
    });
    this.change({ messages: withTail(before, at, [...questions, answer]) });
    this.transcript.follow();

    const isAnswered = await receive(answer, chat.messages, {
      route: "answer",
      request: { model: chat.model, settings: chat.settings },
      signal: stopper.signal,
      onFrame: () => lease.renew(),
    });
    this.running.delete(chat);
    this.save(chat, { messages: isAnswered ? chat.messages : before });
    lease.release();
    if (!isAnswered) giveBack(chat);
    if (chat === this.chat) this.draw();
    if (isAnswered || !answer.error) return;
    if (chat === this.chat) this.composer.say(answer.error);
    else toast(`"${conversations.titleOf(chat)}" got no answer. ${answer.error}`, { subject: "refusal" });
  }
}

function isEmpty(chat) {
  const { content, files } = drafts.get(chat.id);
  return !(chat.messages.length || content || files.length || chat.settings || chat.title);
}
