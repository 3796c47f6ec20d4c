// Makes a double click count as one. Its first click may put another button under the pointer.
import { h } from "./dom.js";

const COVER_MS = 400;
const CONTROLS = "button, .shade";

/** Lies unseen under the pointer for a moment, as a second tap is not reported as a double click. */
const cover = h("div.click-cover");
let lastControl = null;

/** Whether the event is a further click of a series. Only a button that steps on may take one. */
function isRepeat({ target, detail }) {
  if (target === cover) return true;
  if (detail < 2 || !lastControl) return false;
  return !(lastControl.matches(".steps") && target.closest(".steps")?.title === lastControl.title);
}

function swallowRepeat(event) {
  if (!isRepeat(event)) return;
  event.preventDefault();
  event.stopImmediatePropagation();
}

function noteClick({ target, detail, clientX, clientY }) {
  if (!detail) return; // It came from a key or a script.
  lastControl = target.closest(CONTROLS);
  if (!lastControl || lastControl.matches(".steps")) return;
  Object.assign(cover.style, { left: `${clientX}px`, top: `${clientY}px` });
  document.body.append(cover);
  cover.getAnimations().forEach((earlier) => earlier.cancel());
  cover.animate([], COVER_MS).onfinish = () => cover.remove();
}

export function guardDoubleClicks() {
  addEventListener("mousedown", swallowRepeat, { capture: true });
  addEventListener("click", swallowRepeat, { capture: true });
  addEventListener("click", noteClick, { capture: true });
  // After typing, a click is a new one.
  addEventListener("input", () => cover.remove(), { capture: true });
}
