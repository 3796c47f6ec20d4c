// The list of models. As a component of its own, its value is the model's name.
import { fill, h } from "./dom.js";
import { status, watchStatus } from "./server.js";
import { kept } from "./storage.js";

const labelOf = (model) => (model.isExternal ? `${model.id} (external)` : model.id);

export class ModelPicker {
  #name = "";
  #drawn = "";
  #suggested;

  /** Without a choice, it takes the usable model at the index `fallback`. */
  constructor(label, onChange, fallback = 0) {
    // A select cuts a long name, so it lies unseen over a text that can wrap.
    this.shown = h("span", { ariaHidden: "true" });
    this.select = h("select", { ariaLabel: label });
    this.node = h("div.picker", {}, this.shown, this.select);
    this.fallback = fallback;
    this.select.onchange = () => onChange((this.value = this.select.value), true);
    watchStatus(() => {
      const before = this.#drawn;
      this.#draw();
      if (before && before !== this.#drawn) onChange(this.value, false);
    });
  }

  get value() {
    const usable = status.models.filter((model) => model.isUsable);
    const suggested = usable.find((model) => model.id === this.#suggested);
    // A provider does not stand in for a model that is down, unless someone chooses it.
    const hasOwn = status.models.some((model) => !model.isExternal);
    const defaults = usable.filter((model) => !(hasOwn && model.isExternal));
    return this.#name || (suggested ?? defaults.at(this.fallback) ?? defaults[0])?.id || "";
  }

  set value(name) {
    this.#name = name ?? "";
    this.#draw();
  }

  /** Start anew with this model, or with the default one if it cannot be used. */
  suggest(name) {
    this.#suggested = name;
    this.value = "";
  }

  #draw() {
    // Once shown, a model stays, so that nobody talks to another one by surprise.
    const value = (this.#name = this.value);
    const labels = new Map(status.models.filter((m) => m.isUsable).map((m) => [m.id, labelOf(m)]));
    if (!labels.has(value)) {
      const isKnown = status.models.some((model) => model.id === value);
      const why = isKnown ? " (no ready worker)" : status.models.length ? " (not served)" : "";
      labels.set(value, value ? value + why : labels.size ? "Choose a model" : "No model");
    }
    // Only on a change, because new options close an open list.
    const drawn = JSON.stringify([value, ...labels]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    fill(this.select, [...labels].map(([name, label]) => new Option(label, name)));
    this.select.value = value;
    this.shown.textContent = labels.get(value);
  }
}

export function mount(element, props) {
  const name = element.closest(".block").id;
  const picker = new ModelPicker("Model", (value, isChosen) => {
    props.value = value;
    if (isChosen) kept.set(name, value);
  });
  picker.suggest(kept.get(name));
  props.value = picker.value;
  element.append(picker.node);
}
