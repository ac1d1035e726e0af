"""The example rules, evaluated by Prometheus's own tool."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.servers import need
from tests.support.site import ROOT

RULES = ROOT / "engine/docs/prometheus-rules.yml"


@pytest.mark.processes
@pytest.mark.parametrize(
    ("targets", "fires"),
    [(["1 1 stale", "1 stale"], True), ([], True), (["0x10", "1 0x9"], True), (["1 stale", "0x10", "1x10"], False)],
    ids=["all vanished", "there never was one", "all are down", "one is left"],
)
def test_alert_fires_unless_some_target_answers(targets, fires):
    promtool = need("promtool", shutil.which("promtool"))
    series = [{"series": f'up{{job="taskflow",instance="{n}"}}', "values": each} for n, each in enumerate(targets)]
    firing = {"expr": 'count(ALERTS{alertname="TaskFlowUnreachable",alertstate="firing"})', "eval_time": "6m"}
    expected = [firing | {"exp_samples": [{"value": 1}] * fires}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": expected}
    Path("cases.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [case]}))
    result = subprocess.run([promtool, "test", "rules", "cases.yml"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
