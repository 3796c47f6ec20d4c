// The Account panel: who is signed in, their limits and usage, their keys, and signing out.
import { button, copy, fill, h, modal, notice } from "./dom.js";
import { endSession, forgetPerson, person } from "./person.js";
import { call, retryAfter, status, watchKey } from "./server.js";
import { files } from "./storage.js";
import { flush } from "./sync.js";

const LIFETIMES = { "": "Never expires", "7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year" };
const AT_PROXY =
  "Nothing of yours is left on this device. Your sign-in proxy still knows you: sign out there too, or close the browser.";

/** Sign out, and leave nothing of the person's on this device. */
export async function signOut() {
  const unsent = person ? await flush() : 0;
  const loss = `The server lacks your last changes to ${unsent} of your chats. Sign out and lose them?`;
  if (unsent && !confirm(loss)) return;
  const isAtProxy = person ? status.via === "proxy" : !status.canSignIn;
  if (!isAtProxy) await endSession();
  forgetPerson();
  await files.removeUnused();
  // Behind a proxy, a reload would sign them in again.
  if (isAtProxy) fill(document.body, h("p.farewell", { role: "status" }, AT_PROXY));
  else location.reload();
}

export class AccountPanel {
  #who = h("p.who");
  #notices = h("div");
  #limits = h("div", { id: "limits" });
  #usage = h("div", { id: "account-usage" });
  #keys = h("div", { id: "keys" });
  #secret = h("div");

  constructor() {
    const leave = button("Sign out", () => signOut().catch((error) => fill(this.#notices, notice(error.message))));
    const heading = (text) => h("h3.heading", {}, text);
    this.node = modal(
      "Account",
      h("div.buttons.identity", {}, this.#who, person && leave),
      this.#notices,
      this.#limits,
      heading("API keys"),
      this.#keyForm(),
      this.#secret,
      this.#keys,
      heading("Usage"),
      this.#usage,
    );
    this.node.onclose = () => fill(this.#secret); // A secret is shown only once.
    this.#keys.onclick = ({ target }) => target.dataset.id && this.#revoke(target.dataset);
    watchKey(() => this.node.close());
  }

  open() {
    fill(this.#who, status.person);
    fill(this.#notices);
    for (const part of [this.#limits, this.#usage, this.#keys]) fill(part, h("p.working", {}, "Loading…"));
    this.node.showModal();
    this.#loadReport();
    this.#loadKeys();
  }

  #keyForm() {
    const name = h("input.field", { ariaLabel: "Name of the key", placeholder: "A name, such as laptop", required: true });
    const options = Object.entries(LIFETIMES).map(([value, label]) => new Option(label, value));
    const expires = h("select.field", { ariaLabel: "Lifetime" }, options);
    const maker = button("Make a key", null, "primary");
    const onsubmit = async (event) => {
      event.preventDefault();
      maker.disabled = true;
      if (await this.#make(name.value.trim(), expires.value)) name.value = "";
      maker.disabled = false;
      this.#secret.scrollIntoView({ block: "nearest" });
    };
    return h("form.new-key", { onsubmit }, name, expires, maker);
  }

  async #make(name, expires) {
    try {
      const { key } = await call("make-key", { name, expires });
      const copier = button("Copy", () => copy(key).then(() => fill(copier, "Copied")));
      const note = h("p.remark", {}, "Copy it now: it is not shown again. It has your models, and counts as you.");
      fill(this.#secret, h("div.secret", {}, h("code.mono", {}, key), copier), note);
      this.#loadKeys();
      return true;
    } catch (error) {
      fill(this.#secret, notice(error.message));
      return false;
    }
  }

  async #revoke({ id, name }) {
    if (!confirm(`Revoke "${name}"? Whatever uses it will be refused.`)) return;
    try {
      await call("revoke-key", { id });
      fill(this.#secret);
    } catch (error) {
      fill(this.#secret, notice(error.message));
    }
    this.#loadKeys();
  }

  async #loadReport() {
    try {
      const { limits, usage } = await call("account");
      this.#limits.innerHTML = limits;
      this.#usage.innerHTML = usage;
    } catch (error) {
      fill(this.#limits, notice(error.message));
      fill(this.#usage);
      retryAfter(error, () => this.node.open && this.#loadReport());
    }
  }

  async #loadKeys() {
    try {
      this.#keys.innerHTML = await call("list-keys");
    } catch (error) {
      fill(this.#keys, notice(error.message));
      retryAfter(error, () => this.node.open && this.#loadKeys());
    }
  }
}
