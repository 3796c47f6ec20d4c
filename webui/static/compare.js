// The Compare tab: the same questions to two models, or to one with two settings.
import { button, h, toast } from "./dom.js";
import { ModelPicker } from "./picker.js";
import { SettingsForm } from "./settings.js";
import { Sides } from "./sides.js";
import { kept } from "./storage.js";

/** Return a side's model picker and settings, and a function that gives their values. */
function controls(side, fallback) {
  const [name, letter] = [`compare.${side}`, side.toUpperCase()];
  const chosen = kept.get(name) ?? {};
  const change = (changes) => kept.set(name, Object.assign(chosen, changes));
  const picker = new ModelPicker(`Model ${letter}`, (model, isChosen) => isChosen && change({ model }), fallback);
  if (chosen.model) picker.value = chosen.model;
  const form = new SettingsForm((settings) => change({ settings }));
  form.show(chosen.settings);
  const settings = h("details.side-settings", {}, h("summary", {}, `Settings of ${letter}`), form.node);
  const request = () => {
    change({ model: picker.value });
    return chosen;
  };
  return { node: h("header.side-head", {}, picker.node, settings), request };
}

export function mount(element) {
  const sideControls = { a: controls("a", 0), b: controls("b", 1) };
  const clear = button("New comparison", () => {
    const before = sides.replace();
    toast("The comparison was cleared.", () => !sides.isBusy && sides.replace(before));
  });
  const sides = new Sides({
    name: "compare",
    label: "Prompt for both",
    emptyText: "Each side keeps its own history.",
    heads: { a: sideControls.a.node, b: sideControls.b.node },
    messages: kept.get("compare.messages"),
    onSave: (messages) => kept.set("compare.messages", messages),
    requestFor: (side) => ({ route: "answer", request: sideControls[side].request() }),
    onDraw: () => (clear.disabled = sides.isBusy || !sides.messages.a.length),
  });
  const node = h("div.duel.fills-tab", {}, sides.columns, h("div.buttons", {}, clear), sides.composer.node);
  sides.composer.takeDrops(node);
  sides.draw();
  element.append(node);
}
