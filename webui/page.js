// Conversations live in localStorage, one under each key, as {version: 1, id, messages, updated}.
window.corral = (() => {
  const PREFIX = "corral.v1.chat.";
  const read = (id) => JSON.parse(localStorage.getItem(PREFIX + id));
  const all = () =>
    Object.keys(localStorage)
      .filter((key) => key.startsWith(PREFIX))
      .map((key) => JSON.parse(localStorage[key]))
      .sort((a, b) => b.updated - a.updated);
  // For each conversation that this tab has open, its stored copy as this tab last saw it.
  const seen = {};

  function keep(chat) {
    const mine = seen[chat.id];
    if (!chat.messages.length || JSON.stringify(mine?.messages) === JSON.stringify(chat.messages)) return;
    // If another tab has gone on with it meanwhile, this one's version becomes a conversation too.
    const overtaken = mine && read(mine.id)?.updated !== mine.updated;
    const id = overtaken ? Math.random().toString(16).slice(2) : (mine?.id ?? chat.id);
    const copy = { ...chat, id, updated: Date.now() };
    try {
      localStorage.setItem(PREFIX + id, JSON.stringify(copy));
      seen[chat.id] = copy;
    } catch {
      alert("This browser's storage is full, so this chat is not kept. Export it, and clear old ones.");
    }
  }

  addEventListener("pagehide", () => {
    const unfinished = document.querySelector("[data-unfinished]");
    if (unfinished) keep(JSON.parse(unfinished.dataset.unfinished));
  });

  return {
    load(id) {
      const chat = read(id ?? all()[0]?.id);
      if (chat) seen[chat.id] = chat;
      return chat ? JSON.stringify(chat) : "";
    },

    // Returns the open conversation's id, and every conversation's title and id.
    save(stored) {
      const chat = JSON.parse(stored);
      keep(chat);
      const titles = all().map((each) => [[...each.messages[0].content].slice(0, 60).join(""), each.id]);
      return JSON.stringify([seen[chat.id]?.id ?? chat.id, titles]);
    },

    forget(stored) {
      localStorage.removeItem(PREFIX + seen[JSON.parse(stored).id]?.id);
      return "";
    },

    download(stored, system) {
      const turns = JSON.parse(stored).messages.map(({ figures, verbatim, ...message }) => message);
      const messages = system ? [{ role: "system", content: system }, ...turns] : turns;
      const link = document.createElement("a");
      link.href = URL.createObjectURL(new Blob([JSON.stringify({ messages }, null, 2)]));
      link.download = "chat.json";
      link.click();
    },
  };
})();

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.nextElementSibling;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(code.textContent);
  } else {
    // Only secure pages have the clipboard API, and a team's gateway is often plain HTTP.
    getSelection().selectAllChildren(code);
    document.execCommand("copy");
  }
  target.textContent = "Copied";
});
