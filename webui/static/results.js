// Fills the results of Tokens and Choose from routes, and marks those that are outdated.
import { button, fill, h, notice } from "./dom.js";
import { frames, retryAfter, watchKey, watchRecovery } from "./server.js";

const PAUSE_MS = 150;
const running = new Map();
/** The last arguments of `update` for each result. */
const live = new Map();

const bodyOf = (id) => document.querySelector(`#${id} .result`);

export function mount(element) {
  element.append(h("div.result"));
}

/** Show the result of a request, in place of whatever an earlier one still sends. */
async function receive(id, route, request, { pause = 0, onHtml = () => {}, retry = () => {} } = {}) {
  running.get(id)?.abort();
  const { signal } = running.set(id, new AbortController()).get(id);
  const body = bodyOf(id);
  await new Promise((resume) => setTimeout(resume, pause));
  try {
    for await (const { html } of frames(route, request, signal)) {
      if (html === undefined || signal.aborted) continue;
      body.innerHTML = html;
      onHtml();
    }
  } catch (error) {
    if (!signal.aborted) fill(body, notice(error.message));
    retryAfter(error, () => signal.aborted || retry());
  }
  if (!signal.aborted) body.classList.remove("updating");
}

function clear(id) {
  running.get(id).abort();
  delete bodyOf(id).dataset.state;
  fill(bodyOf(id));
}

/** Work a result out because a button was pressed. It can be stopped while it shows progress. */
export function run(id, route, request) {
  const body = bodyOf(id);
  const stop = button("Stop", () => clear(id));
  body.dataset.state = "current";
  fill(body, h("p.working", { role: "status" }, h("progress"), "Sending…", stop));
  receive(id, route, request, { onHtml: () => body.querySelector(".working")?.append(stop) });
}

/** Work a result out again once typing pauses. The old one is dimmed until then. */
export function update(id, route, request) {
  live.set(id, [id, route, request]);
  bodyOf(id)?.classList.add("updating");
  const retry = () => update(id, route, request);
  if (bodyOf(id)) receive(id, route, request, { pause: PAUSE_MS, retry });
}

const updateAll = () => live.forEach((last) => update(...last));

watchRecovery(updateAll);
watchKey(() => {
  [...running.keys()].forEach(clear);
  updateAll();
});

export function markOutdated(id) {
  const dataset = bodyOf(id)?.dataset;
  if (dataset?.state) dataset.state = "outdated";
}
