// The Arena tab: two hidden models answer, and a vote reveals them. The gateway holds their names.
import { button, fill, h, modal, notice } from "./dom.js";
import { call, retryAfter, watchKey } from "./server.js";
import { SIDES, Sides } from "./sides.js";
import { kept } from "./storage.js";

const VOTES = { a: "A is better", b: "B is better", tie: "It is a tie", both_bad: "Both are bad" };

export function mount(element) {
  element.append(new ArenaTab().node);
}

class ArenaTab {
  /** The gateway's {id, winner, models}, from the first question on. */
  battle;

  constructor() {
    const last = kept.get("arena") ?? {};
    this.battle = last.battle;
    this.heads = { a: h("header.side-head.contender"), b: h("header.side-head.contender") };
    this.sides = new Sides({
      name: "arena",
      label: "Prompt for the battle",
      emptyText: "Ask for as long as you like. The name shows after your vote.",
      heads: this.heads,
      messages: last.messages,
      onSave: () => this.save(),
      latest: () => kept.latest("arena")?.messages,
      prepare: (signal) => this.prepare(signal),
      requestFor: (side) => ({ route: "battle-answer", request: { battle: this.battle.id, side } }),
      onDraw: () => this.draw(),
    });
    this.votes = Object.entries(VOTES).map(([winner, label]) => button(label, () => this.vote(winner)));
    this.verdict = h("span.remark", { role: "status" });
    this.again = button("New battle", () => {
      const { battle } = this;
      this.battle = null;
      this.sides.clear("The battle was cleared.", () => (this.battle = battle));
    });
    this.board = h("div.leaderboard");
    const dialog = modal("Leaderboard", this.board);
    watchKey(() => dialog.close());
    const showBoard = button("Leaderboard", () => {
      dialog.showModal();
      this.loadBoard();
    });
    const buttons = h("div.buttons", {}, this.votes, this.verdict, this.again, showBoard);
    this.node = h("div.duel.fills-tab", {}, this.sides.columns, buttons, this.sides.composer.node, dialog);
    this.sides.composer.takeDrops(this.node);
    this.sides.draw();
  }

  /** Store the battle and its messages as one value, so that two tabs cannot mix theirs. */
  save() {
    kept.set("arena", { battle: this.battle, messages: this.sides.messages });
  }

  /** A first question begins a battle. After the vote, the same two models go on. */
  async prepare(signal) {
    if (!this.sides.messages.a.length) this.battle = await call("battle", {}, signal);
  }

  draw() {
    const { winner, models } = this.battle ?? {};
    const { isBusy, messages } = this.sides;
    for (const side of SIDES) {
      const letter = `Model ${side.toUpperCase()}`;
      fill(this.heads[side], models ? `${letter}: ${models[side]}` : letter);
      this.heads[side].classList.toggle("won", winner === side);
    }
    for (const vote of this.votes) {
      vote.hidden = Boolean(winner);
      vote.disabled = isBusy || !messages.a.length;
    }
    fill(this.verdict, winner && `Your vote is counted: ${VOTES[winner]}.`);
    this.again.disabled = isBusy || !messages.a.length;
  }

  async vote(winner) {
    const { id } = this.battle;
    this.votes.forEach((vote) => (vote.disabled = true));
    try {
      const revealed = await call("vote", { battle: id, winner });
      if (this.battle?.id === id) this.battle = revealed;
      this.save();
      this.sides.composer.say(revealed.winner === winner ? "" : "You have voted already, and that vote stands.");
    } catch (error) {
      this.sides.composer.say(error.message);
    }
    this.draw();
  }

  async loadBoard() {
    fill(this.board, h("p.working", { role: "status" }, "Loading…"));
    try {
      this.board.innerHTML = await call("leaderboard");
    } catch (error) {
      fill(this.board, notice(error.message));
      retryAfter(error, () => this.board.checkVisibility() && this.loadBoard());
    }
  }
}
