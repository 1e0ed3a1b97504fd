"""ops/monitoring and docs/operations.md, against promtool and a running fleet."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from harness.fleet import Fleet
from harness.waiting import free_port
from tests.support.observing import Scrape, find_program
from tokenmill.broker.fleet import LaneState, PoolState, WorkerReport
from tokenmill.jobs import Lane
from tokenmill.scaling import wanted_workers
from tokenmill_ops.autoscaler import Demand, Policy, Scale, decide

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "ops" / "monitoring"
MANUAL = (ROOT / "docs" / "operations.md").read_text()
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FOLDER / "grafana" / "dashboards" / "tokenmill.json").read_text())
QUERIES = [
    *(target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())),
    *re.findall(r"```promql\n(.*?)```", MANUAL, re.DOTALL),
]
# Not the modules that log lines name.
METRIC = re.compile(r"\btokenmill_[a-z0-9_]+\b(?!\.[a-z])")


@pytest.fixture(scope="module")
def promtool():
    program = find_program("promtool", "prometheus")

    def run(*arguments, text=None):
        command = [program, *arguments]
        done = subprocess.run(command, cwd=FOLDER, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def scrapes(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("monitored"), card) as fleet:
        ports = [fleet.start_api().port, free_port()]
        fleet.start_worker(metrics_port=ports[1])
        fleet.finish(fleet.submit({"prompt": "a", "max_tokens": 2}))
        return [Scrape(port) for port in ports]


def test_the_configuration_and_the_rules_are_valid(promtool):
    promtool("check", "config", "prometheus.yml")


def test_each_alert_fires_when_it_should_and_is_in_the_manual(promtool):
    promtool("test", "rules", "alerts.test.yml")
    tests = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert {rule["alert"] for rule in RULES} == fired == set(re.findall(r"Tokenmill\w+", MANUAL))


def test_every_query_is_valid_promql(promtool, tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(QUERIES)
    ]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_the_exposition_passes_promtools_lint(promtool, scrapes):
    for scrape in scrapes:
        promtool("check", "metrics", text=scrape.text)


def test_every_metric_and_label_that_a_query_names_is_exported(scrapes):
    labels_of = {sample.name: {*sample.labels} for each in scrapes for sample in each.samples}
    text = "\n".join([*QUERIES, *(rule["expr"] for rule in RULES), str(DASHBOARD["templating"])])
    named = set(METRIC.findall(text))
    assert len(named) > 20 and named <= labels_of.keys()
    for name, selector in re.findall(r"(tokenmill_\w+)\{(.*?)\}", text):
        assert set(re.findall(r"(\w+)(?:=~?|!=|!~)\"", selector)) <= labels_of[name], name


def test_the_manual_lists_exactly_the_metrics_that_are_exported(scrapes):
    exported = re.findall(r"# TYPE (tokenmill_\w+)", "".join(each.text for each in scrapes))
    assert set(METRIC.findall(MANUAL)) == set(exported)


@example(workers=4, max_batch=8, running=1, waiting=2)
@given(
    workers=st.integers(1, 50),
    max_batch=st.integers(1, 256),
    running=st.integers(0, 5000),
    waiting=st.integers(1, 50_000),
)
def test_wanted_workers_are_those_that_the_autoscaler_grows_to(
    workers, max_batch, running, waiting
):
    unfinished = running + waiting
    reports = [WorkerReport(id=str(number), max_batch=max_batch) for number in range(workers)]
    state = PoolState(reports, [LaneState(Lane.BATCH, unfinished, waiting, 1.0)])
    demand = Demand(unfinished, waiting, 1.0, workers, 0, max_batch)
    scale = decide(Policy(0, 10**6, idle_seconds=300), Scale((0.0,) * workers), demand, now=0.0)
    assert max(wanted_workers(state), workers) == scale.workers
    assert wanted_workers(state) <= unfinished
