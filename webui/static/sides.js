// Two conversations side by side with one input, for Compare and the Arena.
import { newAnswer, receive } from "./answer.js";
import { Composer } from "./composer.js";
import { fill, h, notice } from "./dom.js";
import { Transcript } from "./transcript.js";

export const SIDES = ["a", "b"];

export class Sides {
  #stopper;

  /**
   * `requestFor(side)` returns the route and the request of a side's next answer, and
   * `onDraw()` is called after each change. `prepare(signal)` may run before a new turn.
   * `onSave(messages)` stores both conversations, which come back as `messages` after a reload.
   */
  constructor({ name, label, emptyText, heads, messages, requestFor, onSave, onDraw, prepare = () => {} }) {
    Object.assign(this, { name, requestFor, onSave, onDraw, prepare });
    this.messages = messages ?? { a: [], b: [] };
    this.transcripts = {};
    this.notices = {};
    const columns = SIDES.map((side) => {
      const actions = { onRetry: () => this.#retry(side), retriesOnlyLast: true };
      this.transcripts[side] = new Transcript(`Side ${side.toUpperCase()}`, emptyText, actions);
      this.notices[side] = h("div");
      return h("section.side", { id: `${name}-${side}` }, heads[side], this.transcripts[side].node, this.notices[side]);
    });
    this.columns = h("div.sides", {}, columns);
    this.composer = new Composer({
      label,
      placeholder: "Write to both",
      onSend: (question) => this.#send(question),
      onStop: () => this.#stopper?.abort(),
    });
    this.composer.open(name);
    addEventListener("pagehide", () => this.isBusy && this.onSave(this.messages));
  }

  get isBusy() {
    return Boolean(this.#stopper);
  }

  /** Replace both conversations, and return the ones that were there. */
  replace(messages = { a: [], b: [] }) {
    const before = this.messages;
    this.messages = messages;
    SIDES.forEach((side) => fill(this.notices[side]));
    this.onSave(this.messages);
    this.draw();
    return before;
  }

  draw(answering = []) {
    for (const side of SIDES) {
      this.transcripts[side].show(this.messages[side], { isBusy: answering.includes(side), isLocked: this.isBusy });
    }
    this.composer.isBusy = this.isBusy;
    this.onDraw();
  }

  async #send(question) {
    const isAnswered = await this.#turn(SIDES, async (signal) => {
      await this.prepare(signal);
      return (history) => [...history, question];
    });
    if (!isAnswered) this.composer.giveBack(this.name, question);
  }

  #retry(side) {
    this.#turn([side], () => (history) => history.slice(0, -1));
  }

  /** Have these sides answer. If none does, go back to how things were, and return false. */
  async #turn(sides, prepare) {
    const { signal } = (this.#stopper = new AbortController());
    this.draw();
    try {
      const asked = await prepare(signal);
      const before = this.messages;
      const answers = Object.fromEntries(sides.map((side) => [side, newAnswer(this.requestFor(side).request.model)]));
      const longer = sides.map((side) => [side, [...asked(before[side]), answers[side]]]);
      this.replace({ ...before, ...Object.fromEntries(longer) });
      if ((await this.#receive(answers, signal)).includes(true)) return true;
      this.replace(before);
      sides.forEach((side) => fill(this.notices[side], notice(answers[side].error)));
    } catch (error) {
      if (!signal.aborted) this.composer.say(error.message);
    } finally {
      this.#stopper = undefined;
      this.onSave(this.messages);
      this.draw();
    }
    return false;
  }

  #receive(answers, signal) {
    let answering = Object.keys(answers);
    this.draw(answering);
    const receiveOne = async (side) => {
      this.transcripts[side].follow();
      const isAnswered = await receive(answers[side], this.messages[side], { ...this.requestFor(side), signal });
      this.draw((answering = answering.filter((each) => each !== side)));
      return isAnswered;
    };
    return Promise.all(answering.map(receiveOne));
  }
}
