// Changes every few seconds while it is in sight, and the page's server answers.
import { status, watchStatus } from "./server.js";

export function mount(element, props, trigger) {
  const tick = () => status.isOnline && !document.hidden && element.checkVisibility() && trigger("change");
  watchStatus(tick);
  new IntersectionObserver(tick).observe(element);
}
