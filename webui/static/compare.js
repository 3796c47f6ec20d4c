// The Compare tab: the same questions to two models, or to one with two settings.
import { button, h } from "./dom.js";
import { ModelPicker } from "./picker.js";
import { SettingsForm } from "./settings.js";
import { Sides } from "./sides.js";
import { kept } from "./storage.js";

/** Return a side's model picker and settings, and a function that gives their values. */
function controls(side, fallback, hasBegun) {
  const [name, letter] = [`compare.${side}`, side.toUpperCase()];
  const chosen = kept.get(name) ?? {};
  const change = (changes) => kept.set(name, Object.assign(chosen, changes));
  const picker = new ModelPicker(`Model ${letter}`, (model, isChosen) => isChosen && change({ model }), fallback);
  if (hasBegun) picker.value = chosen.model;
  else picker.suggest(chosen.model);
  const form = new SettingsForm((settings) => change({ settings }));
  form.show(chosen.settings);
  const settings = h("details.side-settings", {}, h("summary", {}, `Settings of ${letter}`), form.node);
  const request = () => {
    change({ model: picker.value });
    return chosen;
  };
  return { node: h("header.side-head", {}, picker.node, settings), picker, request };
}

export function mount(element) {
  const messages = kept.get("compare.messages");
  const hasBegun = Boolean(messages?.a.length);
  const sideControls = { a: controls("a", 0, hasBegun), b: controls("b", 1, hasBegun) };
  const pickers = Object.values(sideControls).map(({ picker }) => picker);
  const clear = button("New comparison", () => {
    const models = pickers.map((picker) => picker.value);
    pickers.forEach((picker) => picker.suggest(picker.value));
    sides.clear("The comparison was cleared.", () => pickers.forEach((picker, at) => (picker.value = models[at])));
  });
  const sides = new Sides({
    name: "compare",
    label: "Prompt for both",
    emptyText: "Each side keeps its own history.",
    heads: { a: sideControls.a.node, b: sideControls.b.node },
    messages,
    onSave: (newer) => kept.set("compare.messages", newer),
    latest: () => kept.latest("compare.messages"),
    requestFor: (side) => ({ route: "answer", request: sideControls[side].request() }),
    onDraw: () => (clear.disabled = sides.isBusy || !sides.messages.a.length),
  });
  const node = h("div.duel.comparison.fills-tab", {}, sides.columns, h("div.buttons", {}, clear), sides.composer.node);
  sides.composer.takeDrops(node);
  sides.draw();
  element.append(node);
}
