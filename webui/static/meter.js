// Shows the exact size of the next prompt.
import { fill, h } from "./dom.js";
import { forRequest } from "./messages.js";
import { call, retryAfter, watchKey } from "./server.js";

const PAUSE_MS = 300;

export class Meter {
  node = h("p.remark.meter");
  #timer;
  #counting;
  #question;

  constructor() {
    watchKey(() => this.#question && this.measure(this.#question));
  }

  /** Count a question once typing pauses. An older count never replaces a newer one. */
  measure(question) {
    const { model, settings, messages } = question;
    this.#question = question;
    clearTimeout(this.#timer);
    this.#counting?.abort();
    const { signal } = (this.#counting = new AbortController());
    this.node.classList.add("outdated");
    this.#timer = setTimeout(async () => {
      const count = await forRequest(messages)
        .then((sent) => call("count", { model, settings, messages: sent }, signal))
        // The error is shown when the message is sent.
        .catch((error) => retryAfter(error, () => signal.aborted || this.measure(question)));
      if (!signal.aborted) this.#show(count);
    }, PAUSE_MS);
  }

  #show(count) {
    this.node.classList.remove("outdated");
    if (!count) return fill(this.node);
    const { used, context } = count;
    const bar = h("span.share", {}, h("span", { style: `width: ${Math.min(100, (100 * used) / context)}%` }));
    const full = used >= context ? " · the context is full" : "";
    fill(this.node, bar, `${used.toLocaleString("en")} of ${context.toLocaleString("en")} tokens${full}`);
  }
}
