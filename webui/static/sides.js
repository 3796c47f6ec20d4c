// Two conversations side by side with one input, for Compare and the Arena.
import { carryOver, isUnfinished, newAnswer, receive } from "./answer.js";
import { Composer } from "./composer.js";
import { fill, h, notice, toast, withdrawToast } from "./dom.js";
import * as leases from "./leases.js";
import { watchKey } from "./server.js";
import { Transcript } from "./transcript.js";

export const SIDES = ["a", "b"];

export class Sides {
  #stopper;
  /** Whether this tab has opened in the middle of another tab's answer, and shows it coming. */
  #isFollowing;

  /**
   * `requestFor(side)` returns the route and the request of a side's next answer, and
   * `onDraw()` is called after each change. `prepare(signal)` may run before a new turn.
   * `onSave(messages)` stores both conversations, which come back as `messages` after a reload.
   * `latest()` returns those that any tab has stored last.
   */
  constructor({ name, label, emptyText, heads, messages, requestFor, onSave, latest, onDraw, prepare = () => {} }) {
    Object.assign(this, { name, requestFor, onSave, latest, onDraw, prepare });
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
      onStop: () => (this.#stopper ? this.#stopper.abort() : leases.stopElsewhere(name)),
    });
    this.composer.open(name);
    watchKey(() => this.#clearNotices());
    this.#isFollowing = leases.isElsewhere(name) && this.#unfinished().length > 0 && this.#isLatest();
    if (this.#isFollowing) leases.watch(() => this.#follow());
  }

  get isBusy() {
    return Boolean(this.#stopper) || this.#isFollowing;
  }

  replace(messages = { a: [], b: [] }) {
    withdrawToast(this.name); // Its Undo would replace what is newer.
    this.messages = messages;
    this.#clearNotices();
    this.onSave(this.messages);
    this.draw();
  }

  /** Empty both sides, and offer to undo that until the next question. */
  clear(message, onUndo = () => {}) {
    const before = this.messages;
    const undo = () => {
      onUndo();
      this.replace(before);
    };
    this.replace();
    toast(message, { undo, subject: this.name });
  }

  #clearNotices() {
    SIDES.forEach((side) => fill(this.notices[side]));
  }

  #unfinished() {
    return SIDES.filter((side) => isUnfinished(this.messages[side].at(-1)));
  }

  /** Whether the conversation that was stored last is this one, and not a third tab's. */
  #isLatest() {
    const questions = ({ a }) => JSON.stringify(a.filter((message) => message.role === "user"));
    const latest = this.latest();
    return Boolean(latest) && questions(latest) === questions(this.messages);
  }

  #follow() {
    if (!this.#isFollowing) return;
    this.#isFollowing = leases.isElsewhere(this.name);
    if (this.#isLatest()) {
      const latest = this.latest();
      for (const side of SIDES) this.messages[side] = carryOver(this.messages[side], latest[side]);
      if (!this.#isFollowing) this.onSave(this.messages);
    }
    this.draw();
  }

  draw(answering = this.#isFollowing ? this.#unfinished() : []) {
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
    const lease = new leases.Lease(this.name, {
      onSave: () => this.onSave(this.messages),
      onStop: () => this.#stopper.abort(),
    });
    withdrawToast(this.name);
    this.draw();
    try {
      const asked = await prepare(signal);
      const before = this.messages;
      const answers = Object.fromEntries(sides.map((side) => [side, newAnswer(this.requestFor(side).request.model)]));
      const longer = sides.map((side) => [side, [...asked(before[side]), answers[side]]]);
      this.replace({ ...before, ...Object.fromEntries(longer) });
      if ((await this.#receive(answers, { signal, onFrame: () => lease.renew() })).includes(true)) return true;
      this.replace(before);
      sides.forEach((side) => fill(this.notices[side], notice(answers[side].error)));
    } catch (error) {
      if (!signal.aborted) this.composer.say(error.message);
    } finally {
      this.#stopper = undefined;
      this.onSave(this.messages);
      lease.release();
      this.draw();
    }
    return false;
  }

  #receive(answers, options) {
    let answering = Object.keys(answers);
    this.draw(answering);
    const receiveOne = async (side) => {
      this.transcripts[side].follow();
      const isAnswered = await receive(answers[side], this.messages[side], { ...this.requestFor(side), ...options });
      this.draw((answering = answering.filter((each) => each !== side)));
      return isAnswered;
    };
    return Promise.all(answering.map(receiveOne));
  }
}
