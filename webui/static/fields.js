// What page.py adds to Gradio's own fields: keeping their values, and marking outdated results.
import { kept } from "./storage.js";

// Not one of Gradio's events, since those stop once it has lost its connection.
document.addEventListener("input", ({ target }) => {
  const field = target.closest(".kept");
  if (field) kept.set(`field.${field.id}`, target.type === "checkbox" ? target.checked : target.value);
});

export const restore = (id) => kept.get(`field.${id}`) ?? { __type__: "update" };

export function markCurrent(id) {
  document.getElementById(id).dataset.result = "current";
}

export function markOutdated(id) {
  const { dataset } = document.getElementById(id);
  if (dataset.result) dataset.result = "outdated";
}
