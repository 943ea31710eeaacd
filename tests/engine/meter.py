"""Watches the statements that the engine really sends, and what the database does for them.

Each meter counts `work`, in a unit of its database's own that does not depend on the machine's speed, and lists
in `scans` the statements whose plans read a whole table, or sort rows that they have yet to limit.
"""

import re
from contextlib import contextmanager
from unittest import mock

from django.db import connection
from psycopg import ClientCursor

from django_queuety.db.dialect import translate
from django_queuety.db.parameters import to_parameter
from django_queuety.db.wire import LIBPQ, Wire

_PLANNED = re.compile(r"\s*(SELECT|UPDATE|INSERT|DELETE|WITH)\b")
_PARTIAL = re.compile("queuety_(step_(ready|queue|wake|busy|gate)|job_)")  # Indexes that hold only the rows wanted.
_BIG_TABLES = tuple(f"django_queuety_{name}" for name in ("workflow", "step", "job", "attempt"))


def measure(*sessions):
    return (PlanMeter() if connection.vendor == "postgresql" else SQLiteMeter()).watching(sessions)


@contextmanager
def round_trips():
    """On PostgreSQL: gives a list that gains the statements of each round trip, a list at a time."""
    trips, send = [], Wire.send_all

    def note(wire, statements):
        trips.append([sql for sql, _ in statements])
        return send(wire, statements)

    with mock.patch.object(Wire, "send_all", note):
        yield trips


class PlanMeter:
    """Each statement is first run under EXPLAIN ANALYZE and undone, on its own connection with its own settings."""

    def __init__(self):
        self.work = self.rows = self.statements = 0  # Work is buffers.
        self.scans = []

    @contextmanager
    def watching(self, sessions):
        send = Wire.send_all

        def explain_first(wire, statements):
            rows = []
            for sql, params in statements:
                if _PLANNED.match(sql):
                    self._explain(wire, sql, params)
                rows += send(wire, [(sql, params)])
            return rows

        with mock.patch.object(Wire, "send_all", explain_first):
            yield self

    def _explain(self, wire, sql, params):
        """Through the engine's own prepared statement if it has one, so that a stale plan shows."""
        raw, idle = ClientCursor(wire.connection), wire.is_idle
        body, names = translate(sql, LIBPQ)
        handle = wire._prepared.get(sql, b"meter").decode()
        if handle == "meter":
            raw.execute(f"PREPARE meter AS {body}")
        raw.execute("BEGIN" if idle else "SAVEPOINT meter")
        call = f"EXECUTE {handle}({', '.join(['%s'] * len(names))})" if names else f"EXECUTE {handle}"
        values = [to_parameter(params[name]) for name in names]
        plan = raw.execute(f"EXPLAIN (ANALYZE, BUFFERS, TIMING OFF, FORMAT JSON) {call}", values).fetchone()[0][0][
            "Plan"
        ]
        raw.execute("ROLLBACK" if idle else "ROLLBACK TO meter; RELEASE meter")
        if handle == "meter":
            raw.execute("DEALLOCATE meter")
        self.statements += 1
        self.work += plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        nodes, text = [plan], sql[:200]
        for node in nodes:
            nodes += node.get("Plans", [])
            table = node.get("Relation Name")
            if table in _BIG_TABLES and node["Node Type"].endswith("Scan"):
                self.rows += (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
                if not node.get("Index Cond") and not _PARTIAL.match(node.get("Index Name", "")):
                    self.scans.append(f"{node['Node Type']} of all {node.get('Index Name', table)} in {text}")
            if node["Node Type"].endswith("Sort"):
                self.scans.append(f"Sort by {node['Sort Key']} in {text}")


class SQLiteMeter:
    def __init__(self):
        self.work = self.statements = 0  # Work is tens of instructions of SQLite's virtual machine.
        self.scans = []

    @contextmanager
    def watching(self, sessions):
        sent, raws = [], []
        for session in sessions:
            session.query("SELECT 1")
            raws.append(session.connection.connection)
            raws[-1].set_trace_callback(sent.append)
            raws[-1].set_progress_handler(self._count, 10)
        try:
            yield self
        finally:
            for raw in raws:
                raw.set_trace_callback(None)
                raw.set_progress_handler(None, 0)
        for statement in filter(_PLANNED.match, sent):
            self.statements += 1
            for *_, detail in raws[0].execute(f"EXPLAIN QUERY PLAN {statement}"):
                whole = re.match(rf"SCAN (s|w|{'|'.join(_BIG_TABLES)})\b", detail) and not _PARTIAL.search(detail)
                if whole or "TEMP B-TREE FOR" in detail or "AUTOMATIC" in detail:
                    self.scans.append(f"{detail} in {statement[:200]}")

    def _count(self):
        self.work += 1
