// The top of the page: the banner, and the API key, which is this component's value.
import { guardDoubleClicks } from "./clicks.js";
import { button, fill, h, icon, notice } from "./dom.js";
import { key, status, watchStatus } from "./server.js";
import { files } from "./storage.js";
import { keepTabs } from "./tabs.js";

export function mount(element, props) {
  const banner = h("div.banner");
  const box = h("input.field", { type: "password", ariaLabel: "API key", placeholder: "API key" });
  const remember = h("input", { type: "checkbox" });
  const opener = h("button.action.plain.key-button", { ariaLabel: "Key" });
  opener.innerHTML = `${icon("key")}<span>Key</span>`;
  const form = h(
    "form.key-form",
    { hidden: true },
    box,
    h("label.check", {}, remember, "Remember on this device"),
    button("Use this key", null, "primary"),
    Object.assign(button("Forget the key", () => use("")), { type: "button" }),
  );
  const title = h("div.title-bar", {}, h("h1", {}, "Corral"), opener);
  element.append(banner, form, title);

  async function use(value) {
    props.value = box.value = value;
    await key.set(value, remember.checked);
    showForm(status.needsKey);
  }

  /** Show or hide the form. It opens with the key in use, which another tab may have changed. */
  function showForm(isShown) {
    if (isShown && form.hidden) [box.value, remember.checked] = [key.get(), key.isRemembered()];
    form.hidden = !isShown;
  }

  opener.onclick = () => showForm(form.hidden);
  form.onsubmit = (event) => {
    event.preventDefault();
    use(box.value.trim());
  };
  let neededKey = false;
  watchStatus(() => {
    if (banner.textContent !== status.trouble) fill(banner, notice(status.trouble));
    if (status.needsKey || neededKey) showForm(status.needsKey);
    neededKey = status.needsKey;
    opener.hidden = !(status.needsKey || key.get());
    props.value = key.get(); // Another tab may have changed it.
  });

  // The tabs fill the height that the banner and the form leave.
  new ResizeObserver(() => {
    document.body.style.setProperty("--above-tabs", `${element.offsetHeight}px`);
  }).observe(element);
  guardDoubleClicks();
  keepTabs();
  files.removeUnused();
}
