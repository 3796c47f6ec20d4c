// Who is signed in. A page belongs to one person or to nobody, and reloads when that changes.
//
// All that the browser keeps for a person has their address in its key. It stays when their session
// ends, unseen until they are back, and goes when they sign out or someone else signs in.
import { fill, h, notice } from "./dom.js";
import { actAs, authUrl, isSignedIn, status, watchStatus } from "./server.js";

const LAST = "corral.v1.person";
const PERSONAL = "corral.v1.person.";
const PATIENCE_MS = 2000;

export const prefixOf = (address) => (address ? `${PERSONAL}${encodeURIComponent(address)}/` : "corral.v1.");

const signedIn = () => (isSignedIn() ? status.person : "");

/** Wait until the server has said who this is. If nobody was signed in last, do not wait long. */
async function identify() {
  const waiting = h("div.banner.waiting");
  document.body.append(waiting);
  await new Promise((resume) => {
    const mayGuess = localStorage.getItem(LAST) === null;
    if (mayGuess) setTimeout(resume, PATIENCE_MS);
    watchStatus(() => {
      if (status.person !== undefined || status.isRefused || (mayGuess && status.trouble)) resume();
      else fill(waiting, notice(status.trouble));
    });
  });
  waiting.remove();
  return signedIn();
}

/** The address of the person who is signed in, or "". */
export const person = await identify();

/** The start of the keys under which this page stores things. */
export const PREFIX = prefixOf(person);

/** Whether this page is on its way out, and must store nothing more. */
export let isLeaving = false;

export const isPersonal = (key) => key.startsWith(PERSONAL);

/** Whether a key belongs to someone who has signed out, or was signed in before the last one. */
export function isLeftOver(key) {
  const last = localStorage.getItem(LAST) ?? (isLeaving ? "" : person);
  return isPersonal(key) && !(last && key.startsWith(prefixOf(last)));
}

function removeLeftOvers() {
  for (const storage of [localStorage, sessionStorage]) {
    for (const key of Object.keys(storage).filter(isLeftOver)) storage.removeItem(key);
  }
}

function reload() {
  isLeaving = true;
  removeLeftOvers();
  location.reload();
}

/** End the session, if there is one. */
export async function endSession() {
  const reply = await fetch(authUrl("sign-out"), { method: "POST" })
    .then((response) => response.json())
    .catch(() => ({}));
  // The cookie goes even if the database is away.
  const isOut = reply.signed_out || reply.error?.code === "store_unavailable";
  if (!isOut) throw new Error("The server could not sign you out. Try again.");
}

/** Remove the person's text from this browser. Their other tabs then do the same. */
export function forgetPerson() {
  isLeaving = true;
  localStorage.removeItem(LAST);
  removeLeftOvers();
}

actAs(person);
if (person && localStorage.getItem(LAST) !== person) {
  localStorage.removeItem(LAST);
  removeLeftOvers();
  try {
    localStorage.setItem(LAST, person);
  } catch {
    // With a full storage, nothing else of theirs is kept in it either.
  }
}
removeLeftOvers();

watchStatus(() => {
  if (!isLeaving && status.person !== undefined && signedIn() !== person) reload();
});
addEventListener("storage", ({ key, newValue }) => {
  if (key !== LAST) return;
  if (person && newValue !== person) reload();
  else removeLeftOvers();
});
// The Back button can bring back a page that has missed all of that.
addEventListener("pageshow", ({ persisted }) => persisted && person && reload());
