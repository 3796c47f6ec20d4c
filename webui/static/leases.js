// Tells other tabs which conversations are getting an answer in this one.
// Each has a lease in localStorage, since only secure pages have Web Locks. A crashed tab's runs out.
const PREFIX = "corral.v1.lease.";
const LEASE_MS = 15_000;
const RENEW_MS = 1000;

const held = new Map();
const stops = new BroadcastChannel("corral.v1.stop");
stops.onmessage = ({ data: name }) => held.get(name)?.onStop();

addEventListener("pagehide", () => {
  for (const lease of held.values()) {
    lease.onSave();
    lease.release();
  }
});

export class Lease {
  #renewed = Date.now();
  #timer = setInterval(() => this.renew(), RENEW_MS / 2);

  /** `onSave` stores the answer so far, and `onStop` is called when another tab presses Stop. */
  constructor(name, { onSave, onStop }) {
    Object.assign(this, { name, onSave, onStop });
    held.set(name, this);
    this.#write();
  }

  /** Call this for each frame too, because a hidden tab's timers are slowed. */
  renew() {
    if (Date.now() < this.#renewed + RENEW_MS) return;
    this.#renewed = Date.now();
    this.#write();
    this.onSave();
  }

  release() {
    clearInterval(this.#timer);
    held.delete(this.name);
    localStorage.removeItem(PREFIX + this.name);
  }

  #write() {
    try {
      localStorage.setItem(PREFIX + this.name, Date.now() + LEASE_MS);
    } catch {
      // A full storage cannot show the answer to other tabs either.
    }
  }
}

export const isHeld = (name) => Date.now() < Number(localStorage.getItem(PREFIX + name));

export const isElsewhere = (name) => !held.has(name) && isHeld(name);

export const stopElsewhere = (name) => stops.postMessage(name);

/** Call `watcher` whenever another tab's lease may have begun, been renewed or ended. */
export function watch(watcher) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && watcher());
  setInterval(watcher, RENEW_MS);
}
