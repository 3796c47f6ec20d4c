"""What a page of another site can do with a gateway that has no keys, in a real browser."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

from harness.cluster import Cluster, metric, ready
from harness.processes import wait_until
from harness.programs import program
from tests.support.forks import Forked
from tests.webui.browsing import QUIET

BLIND_WRITES = """async (gateway) => {
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", new Blob(["{}"]), "planted.jsonl");
  const chat = JSON.stringify({ messages: [{ role: "user", content: "Hi" }], max_tokens: 1 });
  for (const [path, body] of [["files", form], ["chat/completions", chat]]) {
    await fetch(`${gateway}/v1/${path}`, { method: "POST", mode: "no-cors", body });
  }
}"""
STATUS = "async ([method, path]) => (await fetch(path, { method })).status"


def test_a_page_can_neither_write_nor_read_under_a_name_of_its_own(browser, tmp_path):
    # Every name leads to this machine, as one does whose owner has rebound it.
    rebinding = browser.browser_type.launch(
        executable_path=program("chromium"), args=[*QUIET, "--host-resolver-rules=MAP * 127.0.0.1"]
    )
    site = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    with Cluster(program=Forked) as cluster, rebinding, site:
        api = cluster.gateway()
        ready(api, cluster.worker())
        own = api.client.files.create(file=b"{}", purpose="batch")

        page = rebinding.new_page()
        page.goto(f"http://page.test:{site.server_port}/")
        page.evaluate(BLIND_WRITES, api.url)
        site.shutdown()
        refused = 'corral_errors_total{code="origin_not_allowed"}'
        assert wait_until(lambda: metric(api, refused) == 2)

        for url, calls in {
            api.url: [("GET", f"/v1/files/{own.id}/content"), ("DELETE", f"/v1/files/{own.id}")],
            cluster.urls[0]: [("GET", "/v2/snapshot")],
        }.items():
            page.goto(url.replace("127.0.0.1", "page.test"))
            assert [page.evaluate(STATUS, call) for call in calls] == [403] * len(calls)
        assert [file.id for file in api.client.files.list()] == [own.id]
        assert api.http.get("/usage").json()["rows"] == []
