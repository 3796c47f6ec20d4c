// Opens the tabs that were open before a reload. A new window starts at the first.
const KEY = "corral.v1.tabs";

const headOf = (group) => group.querySelector(".tab-wrapper");

function remember() {
  const groups = [...document.querySelectorAll(".tabs")].filter((group) => group.checkVisibility());
  const names = groups.map((group) => headOf(group).querySelector("[aria-selected=true]")?.textContent);
  try {
    sessionStorage.setItem(KEY, JSON.stringify(names));
  } catch {
    // With a full storage, the page opens at its first tab.
  }
}

/** Open a tab in each group, from the outermost. A group is drawn only once its own tab is open. */
function reopen(names, at = 0) {
  if (at >= names.length) return;
  const group = document.querySelectorAll(".tabs")[at];
  // A tab that does not fit is in a menu.
  const tabs = group && headOf(group)?.querySelectorAll("[role=tab], .overflow-dropdown button");
  if (!tabs?.length) return requestAnimationFrame(() => reopen(names, at));
  if (tabs[0].ariaSelected !== "true") return; // The visitor was quicker.
  [...tabs].find((tab) => tab.textContent === names[at])?.click();
  reopen(names, at + 1);
}

export function keepTabs() {
  reopen(JSON.parse(sessionStorage.getItem(KEY)) ?? []);
  addEventListener("pagehide", remember);
}
