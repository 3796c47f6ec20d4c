// Receives an answer, and draws its body: the reasoning, the rendered text, and the formulas.
import { copy, fill, h } from "./dom.js";
import { forRequest, hasText } from "./messages.js";
import { NoServer, call, frames, retryAfter } from "./server.js";

const bodies = new WeakMap();
let unrendered = [];
let katex;
let katexFailures = 0;

/** Return the element that shows an answer. It is the same one for as long as the text is. */
export function bodyOf(message) {
  if (!bodies.has(message)) {
    bodies.set(message, new Body(message));
    renderSoon(message);
  }
  return bodies.get(message).node;
}

/**
 * Return another tab's `newer` messages, but with the objects of `older` for those that are the
 * same or have only grown. So they are not shown as raw text while they are rendered again.
 */
export function carryOver(older, newer) {
  return newer.map((message, at) => {
    const known = older[at];
    if (!bodies.has(known) || message.role !== known.role) return message;
    if (!message.content.startsWith(known.content)) return message;
    const hasGrown = message.content !== known.content;
    Object.keys(known).forEach((name) => delete known[name]);
    Object.assign(known, message);
    const body = bodies.get(known);
    body.update(known.verbatim ? {} : { keep: body.text.children.length, blocks: [] });
    if (hasGrown) renderSoon(known);
    return known;
  });
}

function renderSoon(message) {
  if (!message.content || message.verbatim) return;
  if (!unrendered.length) queueMicrotask(render);
  unrendered.push(message);
}

async function render() {
  const messages = unrendered;
  const texts = messages.map((message) => message.content);
  unrendered = [];
  try {
    const rendered = await call("render", texts);
    messages.forEach((message, at) => {
      const body = bodies.get(message);
      if (texts[at].length < body.renderedLength) return; // A later reply has come first.
      body.renderedLength = texts[at].length;
      body.setBlocks(0, rendered[at]);
    });
  } catch (error) {
    messages.forEach((message) => bodies.get(message).update({}));
    retryAfter(error, () => messages.forEach(renderSoon));
  }
}

/**
 * Stream the answer to `history` into `message`, which has an `error` afterwards if it failed.
 * Return whether there is an answer, whole or in part.
 */
export async function receive(message, history, { route, request, signal, onFrame = () => {} }) {
  bodyOf(message);
  const body = bodies.get(message);
  body.setWaiting(true);
  try {
    const messages = await forRequest(history);
    for await (const frame of frames(route, { ...request, messages }, signal)) {
      message.content += frame.content;
      if (frame.reasoning_content) {
        message.reasoning_content = (message.reasoning_content ?? "") + frame.reasoning_content;
      }
      message.verbatim = !frame.blocks;
      Object.assign(message, frame.end);
      body.update(frame);
      onFrame();
    }
  } catch (error) {
    // Leaving the page breaks the stream too, so that counts as an interruption and not as an error.
    const isInterrupted = error instanceof NoServer && hasText(message);
    if (signal.aborted) message.figures = "stopped";
    else if (!isInterrupted) Object.assign(message, { figures: "failed", error: error.message });
  }
  body.setWaiting(false);
  return hasText(message) || !(message.error || signal.aborted);
}

const UNFINISHED = "interrupted";

export const isUnfinished = (message) => message?.figures === UNFINISHED;

/** An answer that has not begun. Until it ends, its figures say what a closed page leaves of it. */
export const newAnswer = (model) => ({ role: "assistant", content: "", model, figures: UNFINISHED });

class Body {
  renderedLength = 0;
  #timer;

  constructor(message) {
    this.message = message;
    this.thoughts = h("p.plain");
    this.reasoning = h("details.reasoning", {}, h("summary", {}, "Reasoning"), this.thoughts);
    this.text = h("div.rendered", { onclick: copyCode });
    this.waiting = h("p.working", { role: "status", hidden: true });
    this.node = h("div", {}, this.reasoning, this.text, this.waiting);
    this.update({});
  }

  update({ keep, blocks }) {
    const { content, reasoning_content: reasoning, verbatim } = this.message;
    this.reasoning.hidden = !reasoning;
    if (this.thoughts.textContent !== (reasoning ?? "")) this.thoughts.textContent = reasoning;
    if (content) this.setWaiting(false);
    if (blocks) this.setBlocks(keep, blocks);
    // A constrained answer is data, which Markdown would alter.
    else fill(this.text, content && h(verbatim ? "pre.data" : "p.plain", {}, content));
  }

  /** Replace all but the first `keep` blocks, so that a selection in those stays. */
  setBlocks(keep, blocks) {
    [...this.text.children].slice(keep).forEach((block) => block.remove());
    for (const html of blocks) {
      const block = this.text.appendChild(h("div"));
      block.innerHTML = html;
      block.querySelectorAll(".formula").forEach(typeset);
    }
  }

  setWaiting(isWaiting) {
    clearInterval(this.#timer);
    this.waiting.hidden = !isWaiting;
    if (!isWaiting) return fill(this.waiting);
    const start = Date.now();
    const show = () => {
      const doing = this.message.reasoning_content ? "Reasoning" : "Waiting for the first token";
      this.waiting.textContent = `${doing}… ${Math.round((Date.now() - start) / 1000)} s`;
    };
    this.#timer = setInterval(show, 500);
    show();
  }
}

async function copyCode({ target }) {
  if (!target.matches("[data-copy]")) return;
  await copy(target.closest(".code").querySelector("pre").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
}

async function loadKatex() {
  const url = (name) => {
    const path = document.querySelector(`meta[name="${name}"]`).content;
    // A browser remembers that a module has failed to load, so each try has its own address.
    return `${window.gradio_config.root}/${path}?try=${katexFailures}`;
  };
  const sheet = h("link", { rel: "stylesheet", href: url("katex.css") });
  const styled = new Promise((onload, onerror) => Object.assign(sheet, { onload, onerror }));
  const script = import(url("katex.js"));
  document.head.append(sheet);
  try {
    return (await Promise.all([script, styled]))[0].default;
  } catch {
    sheet.remove();
    katexFailures++;
    katex = undefined;
    throw new NoServer();
  }
}

async function typeset(formula) {
  try {
    const displayMode = formula.matches(".display");
    const { renderToString } = await (katex ??= loadKatex());
    // To TeX, a bare % would start a comment and hide the rest.
    const tex = formula.dataset.tex.replace(/(?<!\\)%/g, "\\%");
    const html = renderToString(tex, { displayMode, strict: false, maxSize: 20 });
    formula.title = formula.textContent;
    formula.innerHTML = html;
  } catch (error) {
    // Until then, or for good, it stays as the model wrote it.
    retryAfter(error, () => typeset(formula));
  }
}
