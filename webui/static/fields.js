// Keeps the values of Gradio's own fields in the browser.
import { kept } from "./storage.js";

// Not one of Gradio's events, since those stop once it has lost its connection.
document.addEventListener("input", ({ target }) => {
  const field = target.closest(".kept");
  if (field) kept.set(`field.${field.id}`, target.type === "checkbox" ? target.checked : target.value);
});

export const restore = (id) => kept.get(`field.${id}`) ?? { __type__: "update" };
