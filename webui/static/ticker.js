// Changes every few seconds while it is in sight, and the page's server answers.
import { call, status, watchStatus } from "./server.js";

export function mount(element, props, trigger) {
  const tick = () => status.isOnline && !document.hidden && element.checkVisibility() && trigger("change");
  watchStatus(tick);
  new IntersectionObserver(tick).observe(element);
}

/** Return a route's updates for Gradio's components, or none while the banner tells of a fault. */
export const updates = (route) => call(route).catch(() => []);
