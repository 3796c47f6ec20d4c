// Small helpers that make elements, and the page's toasts.

/** Make an element. `spec` is a tag with classes, as in "p.remark". Children are never markup. */
export function h(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  fill(node, ...children);
  return node;
}

/** Replace a node's children, leaving out those that are false. One that stays keeps its focus. */
export function fill(node, ...children) {
  const wanted = children.flat().filter(Boolean);
  const staying = new Set(wanted);
  for (const child of [...node.childNodes]) {
    if (!staying.has(child)) child.remove();
  }
  let next = node.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else if (next) next.before(child);
    else node.append(child);
  }
}

const ICONS = {
  attach: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: "M5 13l4 4L19 7",
  down: "M12 5v14M6 13l6 6 6-6",
  edit: "M4 20l1-5L16 4l4 4L9 19zM14 6l4 4",
  export: "M12 4v11M7 11l5 5 5-5M5 20h14",
  key: "M11 12a4 4 0 1 1-8 0 4 4 0 0 1 8 0h10v4M17 12v3",
  menu: "M4 6h16M4 12h16M4 18h16",
  next: "M10 6l6 6-6 6",
  person: "M16 8a4 4 0 1 1-8 0 4 4 0 0 1 8 0M4 21a8 6 0 0 1 16 0",
  previous: "M14 6l-6 6 6 6",
  restore: "M9 5L4 10l5 5M4 10h11a5 5 0 0 1 0 10h-3",
  retry: "M19 8a8 8 0 1 0 1 5M20 3v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 7h16M4 17h16M9 4v6M15 14v6",
  stop: "M8 8h8v8H8zM11 11h2v2h-2z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

export const icon = (name) =>
  `<svg viewBox="0 0 24 24" aria-hidden="true"><path d="${ICONS[name]}"/></svg>`;

export function iconButton(name, label, onclick, properties = {}) {
  const button = h("button.icon-button", { title: label, ariaLabel: label, onclick, ...properties });
  button.innerHTML = icon(name);
  return button;
}

export const button = (label, onclick, kind = "plain") => h(`button.action.${kind}`, { onclick }, label);

export const notice = (message) => message && h("p.notice", { role: "alert" }, message);

/** Make a dialog, which a click beside it closes. */
export function modal(title, ...children) {
  const dialog = h("dialog.board-dialog", { ariaLabel: title });
  // Not `closedBy`, with which the second click of a double click would close it again.
  dialog.onclick = ({ target, clientX, clientY, detail }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const isOutside = clientX < left || clientX > right || clientY < top || clientY > bottom;
    if (detail && isOutside && target === dialog) dialog.close();
  };
  fill(dialog, h("h2.heading", {}, title, button("Close", () => dialog.close())), ...children);
  return dialog;
}

/** A button that opens the browser's file dialog, and the hidden input behind it. */
export function filePicker(opener, onFiles, properties = {}) {
  const input = h("input", { type: "file", multiple: true, hidden: true, ...properties });
  input.onchange = () => {
    onFiles([...input.files]);
    input.value = "";
  };
  opener.onclick = () => input.click();
  return [opener, input];
}

/**
 * Show a message over the page. One with `undo` offers that, and then goes by itself.
 * Its `subject` lets it be withdrawn once it no longer holds.
 */
export function toast(message, { undo, subject = "" } = {}) {
  document.querySelector(".page-toast")?.remove();
  const close = () => node.remove();
  const node = h(
    "div.page-toast",
    { role: undo ? "status" : "alert" },
    h("span", {}, message),
    undo && button("Undo", () => (close(), undo())),
    iconButton("close", "Dismiss", close),
  );
  node.dataset.subject = subject;
  document.querySelector(".html-container .header-component").append(node);
  if (undo) setTimeout(close, 15_000);
}

export function withdrawToast(subject) {
  const node = document.querySelector(".page-toast");
  if (node?.dataset.subject === subject) node.remove();
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Only secure pages have the clipboard API, and a team's gateway is often plain HTTP.
  const box = document.body.appendChild(h("textarea", { value: text }));
  box.select();
  document.execCommand("copy");
  box.remove();
}

/** Make a text area as tall as its text. */
export function fitHeight(box) {
  box.style.height = "auto";
  if (box.scrollHeight) box.style.height = `${box.scrollHeight}px`;
}

/** Whether a key press means "send". On a touch screen, Enter is the only way to a new line. */
export const isSubmit = (event) =>
  event.key === "Enter" &&
  !event.shiftKey &&
  !event.isComposing &&
  event.keyCode !== 229 && // Safari's Enter that ends a composition.
  !matchMedia("(pointer: coarse)").matches;

export const newId = () =>
  [...crypto.getRandomValues(new Uint8Array(8))].map((n) => n.toString(16).padStart(2, "0")).join("");
