// The input for a message, with its attachments and one button that sends or stops.
import { attach, fileList, isRecording } from "./attachments.js";
import { filePicker, fill, fitHeight, h, iconButton, isSubmit, notice } from "./dom.js";
import { watchKey, watchRecovery } from "./server.js";
import { drafts } from "./storage.js";

export class Composer {
  #name;
  #files = [];
  #reading = 0;
  #isBusy = false;

  constructor({ label, placeholder, onSend, onStop, onChange = () => {} }) {
    Object.assign(this, { onSend, onChange });
    this.box = h("textarea", { rows: 1, ariaLabel: label, placeholder });
    this.box.oninput = () => this.#save();
    this.box.onkeydown = (event) => {
      if (!isSubmit(event)) return;
      event.preventDefault();
      this.#send();
    };
    this.box.onpaste = ({ clipboardData }) => {
      // Office programs put a picture of the copied text beside the text.
      if (!clipboardData.types.includes("text/plain")) this.#attach([...clipboardData.files]);
    };
    this.send = iconButton("send", "Send", () => this.#send(), { className: "icon-button round" });
    this.stop = iconButton("stop", "Stop", onStop, { className: "icon-button round", hidden: true });
    this.notices = h("div");
    this.list = h("div");
    const attacher = filePicker(iconButton("attach", "Attach files"), (chosen) =>
      this.#attach(chosen),
    );
    const row = h("div.input-row", {}, attacher, this.box, this.send, this.stop);
    this.node = h("div.composer", {}, this.notices, h("div.input", {}, this.list, row));
    // An error that came with the trouble at the top of the page goes with it too.
    watchRecovery(() => this.say(""));
    watchKey(() => this.say(""));
    // A hidden box has no height to measure, so it is measured again when it shows.
    new IntersectionObserver(() => fitHeight(this.box)).observe(this.node);
  }

  get draft() {
    return { content: this.box.value, files: this.#files };
  }

  set isBusy(isBusy) {
    this.#isBusy = this.send.hidden = isBusy;
    this.stop.hidden = !isBusy;
    if (!isBusy && this.notices.dataset.untilIdle) this.say("");
  }

  /** Show the draft of this name. */
  open(name) {
    this.#name = name;
    this.#show(drafts.get(name));
    this.say("");
  }

  /** Put a message that got no answer back into its draft, before what was typed since. */
  giveBack(name, { content, files = [] }) {
    this.#change(name, (draft) => ({
      content: [content, draft.content].filter(Boolean).join("\n\n"),
      files: [...files, ...draft.files],
    }));
  }

  say(message, { untilIdle = false } = {}) {
    fill(this.notices, notice(message));
    this.notices.dataset.untilIdle = untilIdle ? "yes" : "";
  }

  sayBusy() {
    this.say("An answer is still coming. Wait, or stop it.", { untilIdle: true });
  }

  /** Attach the files that are dropped on `area`. */
  takeDrops(area) {
    area.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    area.ondrop = (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    };
  }

  #send() {
    const { content, files } = this.draft;
    if (!content.trim() && !files.length) return;
    if (this.#isBusy) return this.sayBusy();
    if (this.#reading) return this.say("An attachment is still being read.");
    // At once, so that what is typed next is not cleared with it.
    this.#change(this.#name, () => ({ content: "", files: [] }));
    this.say("");
    this.onSend({ role: "user", content, ...(files.length && { files }) });
  }

  async #attach(chosen) {
    const [name, problems] = [this.#name, []];
    this.#reading++;
    for (const file of chosen) {
      try {
        if (isRecording(file)) this.say(`${file.name} is being transcribed.`);
        const attached = await attach(file);
        this.#change(name, (draft) => ({ ...draft, files: [...draft.files, attached] }));
      } catch (error) {
        problems.push(error.message);
      }
    }
    this.#reading--;
    this.say(problems.join(" "));
  }

  /** Change a draft, which may no longer be the one that shows. */
  #change(name, changed) {
    if (name !== this.#name) return drafts.set(name, changed(drafts.get(name)));
    this.#show(changed(this.draft));
    this.#save();
  }

  #show({ content, files }) {
    if (this.box.value !== content) this.box.value = content;
    this.#files = files;
    const remove = (file) =>
      this.#change(this.#name, (draft) => ({ ...draft, files: files.filter((each) => each !== file) }));
    fill(this.list, fileList(files, remove));
    fitHeight(this.box);
  }

  #save() {
    drafts.set(this.#name, this.draft);
    fitHeight(this.box);
    this.onChange();
  }
}
