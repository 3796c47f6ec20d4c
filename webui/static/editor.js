// Edits a message in its place, so that the draft of the next one is left alone.
import { fileList } from "./attachments.js";
import { button, fitHeight, h, isSubmit } from "./dom.js";

/** Return the editor for `edit`, which is {content, files} and changes as one types. */
export function editor(edit, { verb, onChange, onDone, onCancel }) {
  const box = h("textarea.field", { value: edit.content, ariaLabel: "Edited text" });
  const finish = () => (edit.content.trim() || edit.files.length) && onDone();
  box.oninput = () => {
    edit.content = box.value;
    fitHeight(box);
    onChange();
  };
  box.onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) onCancel();
    if (!isSubmit(event)) return;
    event.preventDefault();
    finish();
  };
  const list = () =>
    fileList(edit.files, (file) => {
      edit.files = edit.files.filter((each) => each !== file);
      node.firstChild.replaceWith(list());
      onChange();
    });
  const buttons = h("div.buttons", {}, button("Cancel", onCancel), button(verb, finish, "primary"));
  const node = h("div.editor", {}, list(), box, buttons);
  requestAnimationFrame(() => fitHeight(box));
  return node;
}
