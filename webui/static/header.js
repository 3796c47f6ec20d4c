// The top of the page: the banner, the sign-in, and the API key, which is this component's value.
import { AccountPanel, signOut } from "./account.js";
import { guardDoubleClicks } from "./clicks.js";
import { button, fill, h, icon, notice, toast } from "./dom.js";
import { person } from "./person.js";
import { authUrl, key, status, watchStatus } from "./server.js";
import { files } from "./storage.js";
import { keepTabs } from "./tabs.js";

export function mount(element, props) {
  const banner = h("div.banner");
  const box = h("input.field", { type: "password", ariaLabel: "API key", placeholder: "API key" });
  const remember = h("input", { type: "checkbox" });
  const opener = h("button.action.plain.key-button", { ariaLabel: "Key" });
  opener.innerHTML = `${icon("key")}<span>Key</span>`;
  const formButton = (...parts) => Object.assign(button(...parts), { type: "button" });
  const enter = formButton("Sign in", signIn, "primary");
  const leave = formButton("Sign out", () => signOut().catch((error) => toast(error.message)));
  const useKey = button("Use this key", null, "primary");
  const keyParts = [
    box,
    h("label.check", {}, remember, "Remember on this device"),
    useKey,
    formButton("Forget the key", () => use("")),
  ];
  const form = h("form.key-form", { hidden: true });
  const panel = new AccountPanel();
  const who = h("span");
  const account = h("button.action.plain.key-button.account-button", { ariaLabel: "Account" });
  account.innerHTML = icon("person");
  account.append(who);
  account.onclick = () => {
    element.append(panel.node);
    panel.open();
  };
  const openers = h("div.buttons");
  element.append(banner, form, h("div.title-bar", {}, h("h1", {}, "Corral"), openers));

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
    const hasNoTeam = status.code === "not_in_team";
    const needsKey = status.needsKey || hasNoTeam;
    if (needsKey || neededKey) showForm(needsKey);
    neededKey = needsKey;
    opener.hidden = !(needsKey || key.get());
    const mayEnter = status.canSignIn && !hasNoTeam;
    const mayLeave = !key.get() && (person || hasNoTeam);
    fill(form, mayEnter && enter, mayLeave && leave, keyParts);
    useKey.className = `action ${mayEnter ? "plain" : "primary"}`;
    fill(openers, opener, !needsKey && status.person && account);
    who.textContent = status.person ?? "";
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

function signIn() {
  key.set(""); // It would be used in place of the session.
  const url = authUrl("sign-in");
  url.searchParams.set("next", location.pathname);
  location.assign(url);
}
