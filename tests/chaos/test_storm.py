import re
import subprocess
import sys

import pytest
from django.conf import settings

from tests.chaos.audit import HEADINGS, greatest_lead, most_at_once
from tests.support.commands import ROOT


@pytest.mark.timeout(300)
def test_a_short_storm_does_no_harm():
    options = ["--runs", "400", "--seed", "1", "--patience", "30"] + ["--sqlite"] * (settings.TEST_DB == "sqlite")
    command = [sys.executable, "-m", "tests.chaos", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as storm:
        try:
            report = storm.communicate()[0]
        finally:
            storm.terminate()  # Not a kill: it has workers and a server to stop.
    assert storm.returncode == 0, report
    assert all(f" 0  {heading}\n" in report for heading in HEADINGS), report
    for evidence in ("kill worker", "kill child", "freeze worker", "retry", "atomic writes", "paced starts"):
        assert evidence in report
    for evidence in ("children", "events taken", "approvals decided", "undos", "undos of losers"):
        assert re.search(f" {evidence} [1-9]", report), report


def test_the_audit_sees_overlaps_and_bursts():
    assert most_at_once([(0, 1), (1, 2), (2, 3)]) == 1
    assert most_at_once([(0, 3), (1, 4), (2, 5), (4.5, 6)]) == 3
    assert greatest_lead([10, 11, 12, 20], interval=1) == 0
    assert greatest_lead([10, 20, 20, 20, 21], interval=1) == 2
