"""The manual's examples run, its links lead somewhere, and its reference is complete.

The tutorial and the recipes have tests of their own.
"""

import doctest
import re
import sys
from dataclasses import fields
from importlib import import_module

import pytest

import django_queuety
from django_queuety import approve_workflow, conf, reject_workflow, signals
from django_queuety.definition.options import Options
from django_queuety.testing import drain
from django_queuety.worker.config import WorkerConfig
from tests.support import docs

PAGES = sorted([*docs.ROOT.glob("*.md"), *docs.ROOT.glob("docs/**/*.md")])


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`load(page)` imports the page's one module."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def load(page):
        [path] = docs.extract(page, tmp_path)
        names.append(path.stem)
        return import_module(path.stem)

    yield load
    for name in names:
        del sys.modules[name]


def play_session(page):
    """Run the page's one console session. Returns how many of its statements failed, and how many it has."""
    [session] = docs.blocks(page, "pycon")
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(session, {}, page, None, 0))
    return result.failed, result.attempted


def test_the_readme_session(load, worker, tmp_path):
    load("README.md")
    worker(env={"PYTHONPATH": str(tmp_path)})
    assert play_session("README.md") == (0, 2)


@pytest.mark.parametrize(("page", "statements"), [("children.md", 6), ("waiting.md", 9), ("undo.md", 10)])
def test_the_opening_example(load, db, page, statements):
    load(f"docs/{page}")
    assert play_session(f"docs/{page}") == (0, statements)


def test_the_approved_path_jumps_past_the_rejected_one(load, db):
    article = load("docs/waiting.md").article
    approved, rejected = approve_workflow(article.dispatch()), reject_workflow(article.dispatch(), comment="Too long")
    drain()
    assert list(approved.wait().state) == ["review", "published"]
    assert (list(rejected.wait().state), rejected.state["reason"]) == (["review", "reason"], "Too long")


def test_the_chord_from_celery(load, db):
    run = load("docs/celery.md").squares.dispatch({"n": 4})
    drain()
    assert run.wait().state["total"] == 14


def test_the_loop(load, db):
    run = load("docs/workflows.md").halving.dispatch({"n": 16})
    drain()
    assert (run.wait().state, run.steps.count()) == ({"n": 1}, 4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("workflows.md", [*django_queuety.__all__, *signals.__all__]),
        ("options.md", [*(option.name for option in fields(Options)), *conf.KEYS]),
        (
            "commands.md",
            [
                f"--{f.name.replace('_', '-')}"
                for f in fields(WorkerConfig)
                if f.name not in ("verbosity", "id", "command")
            ],
        ),
    ],
)
def test_every_public_name_is_in_the_reference(page, names):
    text = (docs.ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf"`(raise )?{name}\b", text)] == []
