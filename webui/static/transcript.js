// Shows a conversation's messages, each with its buttons, and follows the newest.
import { bodyOf } from "./answer.js";
import { fileList } from "./attachments.js";
import { copy, fill, h, icon, iconButton, notice } from "./dom.js";

const NEAR_THE_END = 40;
const SCROLL_MS = 500;

export class Transcript {
  #follows = true;
  #lastTop = 0;

  /** `actions` may have onRetry(at), onEdit(at) and onVersion(at, position). */
  constructor(label, emptyText, actions) {
    Object.assign(this, { emptyText, actions });
    this.turns = h("div.turns");
    this.scroller = h("div.scroller", { role: "log", ariaLabel: label, tabIndex: 0 }, this.turns);
    this.jump = iconButton("down", "Go to the end", () => this.follow(), { hidden: true });
    this.node = h("div.transcript", {}, this.scroller, this.jump);

    // Only the reader lets go of the end. Text that changes its height scrolls too.
    let touched = -Infinity;
    for (const type of ["wheel", "touchmove", "keydown", "pointerdown"]) {
      this.scroller.addEventListener(type, () => (touched = performance.now()), { passive: true });
    }
    // What a click opens, such as the reasoning or an editor, stays where it is.
    const holdStill = () => (this.#follows &&= this.scroller.ariaBusy === "true");
    this.scroller.addEventListener("click", holdStill, { capture: true });
    this.scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      const isReaders = performance.now() < touched + SCROLL_MS || this.scroller.matches(":active");
      if (scrollHeight - scrollTop - clientHeight < NEAR_THE_END) this.#follows = true;
      else if (isReaders && scrollTop < this.#lastTop) this.#follows = false;
      this.#lastTop = scrollTop;
      this.jump.hidden = this.#follows;
    };
    const sizes = new ResizeObserver(() => this.#follows && this.follow());
    [this.turns, this.scroller].forEach((node) => sizes.observe(node));
  }

  /** Go to the end, and stay there as the text grows. */
  follow() {
    this.#follows = this.jump.hidden = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
    this.#lastTop = this.scroller.scrollTop;
  }

  /**
   * Draw the messages. With `isBusy` the last one is still coming, and with `isLocked` none can be
   * changed. `replacing` has the elements that stand in some messages' places.
   */
  show(messages, { isBusy = false, isLocked = isBusy, replacing = {} } = {}) {
    const top = this.scroller.scrollTop;
    const earlier = this.turns.querySelectorAll(":scope > article");
    const turns = messages.map((message, at) => {
      const isComing = isBusy && at === messages.length - 1;
      const footer = !isComing && this.#footer(message, at, isLocked, messages.length);
      const parts = replacing[at] ?? [...this.#content(message), footer];
      // The same element is used again, so that an editor or a selection in it is not disturbed.
      const turn = earlier[at] ?? h("article");
      turn.className = `turn ${message.role}`;
      fill(turn, parts);
      return turn;
    });
    fill(this.turns, turns.length ? turns : h("p.empty", {}, this.emptyText));
    if (this.#follows) this.follow();
    else this.scroller.scrollTop = top;
    this.scroller.ariaBusy = isBusy;
  }

  #content(message) {
    if (message.role === "assistant") {
      return [message.model && h("p.author", {}, message.model), bodyOf(message), notice(message.error)];
    }
    return [fileList(message.files), message.content && h("p.bubble", {}, message.content)];
  }

  #footer(message, at, disabled, count) {
    const { onRetry, onEdit, onVersion, retriesOnlyLast } = this.actions;
    const copier = iconButton("copy", "Copy", async () => {
      await copy(message.content);
      copier.innerHTML = icon("done");
      setTimeout(() => (copier.innerHTML = icon("copy")), 1500);
    });
    const { others = [], position } = message;
    const step = (name, label, to) =>
      iconButton(name, label, () => onVersion(at, to), {
        className: "icon-button steps",
        disabled: disabled || to < 0 || to > others.length,
      });
    const canRetry = onRetry && (!retriesOnlyLast || at === count - 1);
    return h(
      "footer",
      {},
      others.length && [
        step("previous", "Earlier version", position - 1),
        h("span.remark", {}, `${position + 1}/${others.length + 1}`),
        step("next", "Later version", position + 1),
      ],
      copier,
      onEdit && iconButton("edit", "Edit", () => onEdit(at), { disabled }),
      canRetry && iconButton("retry", "Retry", () => onRetry(at), { disabled }),
      message.figures && h("span.remark.figures", {}, message.figures),
    );
  }
}
