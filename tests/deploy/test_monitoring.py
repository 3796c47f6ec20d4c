"""The scrape config, the alerts and the dashboard, on a real Prometheus."""

import json
import math
import re
import shutil

import httpx
import pytest
import yaml

from corral.settings import GatewaySettings
from harness.processes import CORRAL, Process, call, free_port, wait_until
from harness.programs import ROOT, program
from tests.support import models
from tests.support.scripted import Stack

FOLDER = ROOT / "deploy/monitoring"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}


def queries(title):
    """A panel's queries, with the variables filled in as Grafana would."""
    return [
        target["expr"].replace("$__rate_interval", "5m").replace("$model", ".*")
        for target in PANELS[title]["targets"]
    ]


class Prometheus:
    def __init__(self, address):
        self.http = httpx.Client(base_url=f"http://{address}", trust_env=False)
        self.moment = {}
        """The time at which queries are evaluated, if not now."""

    def get(self, path, **parameters):
        response = self.http.get(f"/api/v1/{path}", params=parameters)
        assert response.status_code == 200, (parameters, response.text)
        return response.json()["data"]

    def values(self, query):
        result = self.get("query", query=query, **self.moment)["result"]
        return [float(series["value"][1]) for series in result]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has scraped two rounds of an answer and a failure, because a rate takes two samples."""
    server, address = program("prometheus"), f"127.0.0.1:{free_port()}"
    folder = shutil.copytree(FOLDER, tmp_path_factory.mktemp("prometheus"), dirs_exist_ok=True)
    keys = folder / "keys.yaml"
    (folder / "monitor.key").write_text(call(*CORRAL, "key", "eye", "--keys", keys, "--monitor"))
    with Stack(GatewaySettings(api_key=["unused"], keys=str(keys))) as gateway:
        config = yaml.safe_load((folder / "prometheus.yaml").read_text())
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        target = gateway.url.removeprefix("http://")
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        flags = [
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={address}",
            "--scrape.discovery-reload-interval=100ms",
        ]
        with Process(*flags, program=[server]) as process:
            engine = gateway.add("smol", models.profile(models.SMOL))
            process.wait_for("Server is ready")
            prometheus = Prometheus(address)
            for count in (1, 2):
                engine.reset()
                assert gateway.say() == ("Hello there", "stop")
                engine.failure = "It failed, as scripted."
                gateway.refusal("/v1/completions", 502, prompt="Hi")
                failures = 'corral_errors_total{code="worker_failed"}'
                query = f"timestamp({failures}) and {failures} == {count}"
                (scraped,) = wait_until(lambda query=query: prometheus.values(query))
            # On a busy machine a later scrape may time out, and leave the series stale.
            prometheus.moment = {"time": scraped + 0.001}
            yield prometheus


def test_prometheus_scrapes_with_a_monitor_key(prometheus):
    assert prometheus.values('corral_workers{model="smol"}') == [1]
    assert prometheus.values('up{job="corral"}') == [1]


def test_every_alert_is_loaded_runs_and_says_what_to_do(prometheus):
    def evaluated():
        rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    health = {rule["name"]: rule["health"] for rule in wait_until(evaluated)}
    assert health == dict.fromkeys(RULES, "ok")
    holding = [name for name, rule in RULES.items() if prometheus.values(rule["expr"])]
    assert holding == ["CorralHighErrorShare"]
    assert all(rule["annotations"].keys() == {"summary", "remedy"} for rule in RULES.values())


def test_every_metric_that_is_named_exists(prometheus):
    text = json.dumps([RULES, DASHBOARD])
    assert set(re.findall(r"corral_\w+", text)) <= set(prometheus.get("label/__name__/values"))


@pytest.mark.parametrize("title", PANELS)
def test_every_panel_has_data(prometheus, title):
    for query in queries(title):
        values = prometheus.values(query)
        assert values and all(map(math.isfinite, values)), query


def test_the_dashboards_variables_and_values(prometheus):
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    metric, label = re.fullmatch(
        r"label_values\((.*), (.*)\)", variables["model"]["query"]
    ).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": metric}) == ["smol"]
    assert variables["datasource"]["type"] == "datasource"
    assert {panel["datasource"]["uid"] for panel in PANELS.values()} == {"${datasource}"}
    for title, value in {"Gateways up": 1, "Gateways down": 0, "Ready workers": 1}.items():
        assert prometheus.values(*queries(title)) == [value], title
    assert 0 < prometheus.values(*queries("Server errors"))[0] < 1


def on_two_gateways(series):
    """promtool's input for series that the gateways a and b both report, a sample a minute."""
    return [
        {"series": name.replace("{", f'{{instance="{instance}",'), "values": values}
        for name, values in series.items()
        for instance in "ab"
    ]


def first_tokens(slow):
    """Of 100 requests a minute, so many take between 10 and 30 s."""
    name = 'corral_time_to_first_token_seconds_bucket{{model="m",le="{}"}}'
    counts = {"1.0": 100 - slow, "10.0": 100 - slow, "30.0": 100, "+Inf": 100}
    return {name.format(bound): f"0+{count}x30" for bound, count in counts.items()}


UP = {'up{job="corral"}': "1x30"}
ANSWERS = {'corral_requests_total{route="/v1/completions",status="200"}': "0+90x30"}
WORKERS = {'corral_workers{model="m"}': "2x30", 'corral_workers{model="idle"}': "0x30"}
REFUSALS = {'corral_errors_total{code="model_unavailable"}': "0+1x30"}
# Each case has its series, and the alerts that fire after 30 minutes, with labels and summary.
CASES = {
    "a healthy fleet with an idle model": (
        ANSWERS
        | WORKERS
        | first_tokens(slow=4)
        | {
            'corral_waiting{model="m"}': "32x30",
            'corral_requests_total{route="/v1/completions",status="502"}': "0+1x30",
            'corral_requests_total{route="/v1/completions",status="429"}': "0+50x30",
            'corral_requests_total{route="/ready",status="503"}': "0+50x30",
            "corral_database_up{}": "1x30",
        },
        [],
    ),
    "one worker was lost": ({"corral_resumes_total{}": "0x24 100x5"}, []),
    "refusals while every model has a worker": (
        REFUSALS | {'corral_workers{model="m"}': "1x30"},
        [],
    ),
    "gateways are down": (
        {'up{job="corral"}': "1x25 0x4"},
        [
            ("GatewayDown", {"job": "corral", "instance": it}, f"Prometheus cannot scrape {it}.")
            for it in "ab"
        ],
    ),
    "no gateway is discovered": (
        {'up{job="corral"}': "1x10"},
        [("GatewayDown", {"job": "corral"}, "Prometheus cannot scrape any gateway.")],
    ),
    "requests find no worker": (
        WORKERS | REFUSALS,
        [
            (
                "ModelWithoutWorker",
                {},
                "Requests are refused because their model has no worker. These have none: idle",
            )
        ],
    ),
    "requests fail": (
        ANSWERS | {'corral_requests_total{route="/v1/completions",status="503"}': "0+10x30"},
        [("HighErrorShare", {}, "10% of requests fail on the server's side.")],
    ),
    "streams fail after their 200": (
        ANSWERS | {'corral_errors_total{code="worker_failed"}': "0+18x30"},
        [("HighErrorShare", {}, "20% of requests fail on the server's side.")],
    ),
    "first tokens are slow": (
        first_tokens(slow=6),
        [
            (
                "SlowFirstToken",
                {"model": "m"},
                "Over 5% of the requests for m wait more than 10 s for a token.",
            )
        ],
    ),
    "a queue is long": (
        WORKERS | {'corral_waiting{model="m"}': "40x30"},
        [("LongQueue", {"model": "m"}, "20 sequences wait at each worker of m.")],
    ),
    "workers keep being lost": (
        {"corral_resumes_total{}": "0+1x30"},
        [("ManyResumes", {}, "Answers keep moving to other workers, because their own are lost.")],
    ),
    "a save was refused": (
        {"corral_cluster_file_errors{}": "0x20 1x10"},
        [("ClusterFileRefused", {}, "The cluster file is not wholly in force.")],
    ),
    "the database is away": (
        {"corral_database_up{}": "1x25 0x4"},
        [
            ("DatabaseDown", {"instance": it}, f"The gateway {it} cannot reach its database.")
            for it in "ab"
        ],
    ),
}


def run_promtool(folder, tests):
    path = folder / "tests.yaml"
    path.write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    assert "SUCCESS" in call(program("promtool"), "test", "rules", path)


def test_each_alert_fires_when_it_should_and_no_other_does(tmp_path):
    def expectation(alert, firing):
        rule = RULES[alert]
        expected = [
            {
                "exp_labels": rule["labels"] | labels,
                "exp_annotations": rule["annotations"] | {"summary": summary},
            }
            for name, labels, summary in firing
            if f"Corral{name}" == alert
        ]
        return {"eval_time": "30m", "alertname": alert, "exp_alerts": expected}

    assert {f"Corral{alert[0]}" for _, firing in CASES.values() for alert in firing} == set(RULES)
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": on_two_gateways(UP | series),
            "alert_rule_test": [expectation(alert, firing) for alert in RULES],
        }
        for name, (series, firing) in CASES.items()
    ]
    run_promtool(tmp_path, tests)


def test_two_gateways_add_their_own_work_but_not_the_fleets(tmp_path):
    gauges = {f'corral_{name}{{model="m"}}': "3x30" for name in ("workers", "running", "waiting")}
    expected = {
        "Ready workers": ('{model="m"}', 3),
        "Running sequences": ('{model="m"}', 3),
        "Waiting sequences": ('{model="m"}', 3),
        "Running jobs": ('{kind="batch"}', 6),
        "Requests": ("{}", 3),
    }
    checks = [
        {
            "eval_time": "30m",
            "expr": queries(title)[0],
            "exp_samples": [{"labels": labels, "value": value}],
        }
        for title, (labels, value) in expected.items()
    ]
    series = on_two_gateways(gauges | ANSWERS | {'corral_jobs{kind="batch"}': "3x30"})
    run_promtool(tmp_path, [{"interval": "1m", "input_series": series, "promql_expr_test": checks}])
