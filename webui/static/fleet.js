// The Fleet tab. It is refreshed with the status while it is in sight.
import { fill, h } from "./dom.js";
import { legend, plot } from "./plots.js";
import { call, status, watchKey, watchStatus } from "./server.js";

const TIMEOUT_MS = 30_000;
const PLOTS = {
  load: { title: "Load", unit: "running or waiting", hasLines: true },
  latency: { title: "Time to first token", unit: "seconds, p95", hasLines: false },
};

export function mount(element) {
  const parts = { fleet: h("div"), history: h("div"), usage: h("div"), batches: h("div") };
  for (const [id, part] of Object.entries(parts)) element.append(Object.assign(part, { id }));
  let shown = {};
  let asking;

  /** Draw only what has changed, so that a selection in the rest stays. */
  function show(report) {
    for (const [name, part] of Object.entries(parts)) {
      if (JSON.stringify(report[name]) === JSON.stringify(shown[name])) continue;
      if (name === "history") fill(part, report.history && drawHistory(report.history));
      else part.innerHTML = report[name] ?? "";
    }
    shown = report;
  }

  async function refresh() {
    if (status.needsKey) return show({});
    if (asking || !status.isOnline || document.hidden || !element.checkVisibility()) return;
    const mine = new AbortController();
    asking = mine;
    const timer = setTimeout(() => mine.abort(), TIMEOUT_MS);
    // The banner tells of a fault.
    const report = await call("fleet", {}, mine.signal).catch(() => shown);
    clearTimeout(timer);
    if (asking !== mine) return;
    asking = undefined;
    show(report);
  }

  watchKey(() => {
    asking = undefined;
    show({});
  });
  watchStatus(refresh);
  new IntersectionObserver(refresh).observe(element);
}

function drawHistory(history) {
  const plots = Object.entries(PLOTS).map(([id, options]) => plot(history, id, options));
  return [h("div.plots", {}, plots), legend(history)];
}
