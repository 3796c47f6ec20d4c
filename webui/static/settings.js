// The form for a conversation's settings. Values stay as they were typed; settings.py reads them.
import { h } from "./dom.js";

export const DEFAULTS = { system: "", temperature: "", top_p: "", max_tokens: "", output: "text", constraint: "" };

export const OUTPUTS = {
  text: ["Free text"],
  choice: ["Choice", "One option on each line"],
  regex: ["Regex", "A regular expression"],
  json: ["JSON Schema", '{"type": "object"}'],
};

export class SettingsForm {
  constructor(onChange) {
    const number = (placeholder) => h("input.field", { inputMode: "decimal", placeholder });
    const outputs = Object.entries(OUTPUTS).map(([value, [label]]) => new Option(label, value));
    this.fields = {
      system: h("textarea.field", { rows: 5 }),
      temperature: number("The model's own"),
      top_p: number("The model's own"),
      max_tokens: number("All that fit"),
      output: h("select.field", {}, outputs),
      constraint: h("textarea.field.mono", { rows: 5, spellcheck: false }),
    };
    const labels = ["System prompt", "Temperature", "Top p", "Max tokens", "Output", "Constraint"];
    const rows = Object.values(this.fields).map((field, at) => {
      field.ariaLabel = labels[at];
      return h("label", {}, h("span.remark", {}, labels[at]), field);
    });
    this.node = h("div.settings", {}, rows);
    this.node.oninput = () => {
      this.#showConstraint();
      onChange(Object.fromEntries(Object.entries(this.fields).map(([name, { value }]) => [name, value])));
    };
  }

  show(settings) {
    for (const [name, field] of Object.entries(this.fields)) {
      const value = settings?.[name] ?? DEFAULTS[name];
      if (field.value !== value) field.value = value;
    }
    this.#showConstraint();
  }

  #showConstraint() {
    const { constraint, output } = this.fields;
    constraint.parentNode.hidden = output.value === "text";
    constraint.placeholder = OUTPUTS[output.value][1] ?? "";
  }
}
