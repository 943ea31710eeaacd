"""PostgreSQL's statements for a batch of rows, in which each column travels as one array."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from django_queuety.db.dialect import parameters_as_columns
from django_queuety.db.table import Batch, Pairs, Row, Table

_TYPES = {"BooleanField": "boolean", "CharField": "text", "TextField": "text", "DateTimeField": "timestamptz"}
_BLANKS: dict[tuple[type, object], str] = {
    (type(None), None): "NULL",
    (int, 0): "0",
    (str, ""): "''",
    (bool, False): "false",
    (bool, True): "true",
}


class Shape(NamedTuple):
    """How each attribute of a batch reaches the server. Batches of one shape share a statement."""

    table: Table
    arrays: tuple[str, ...]  # One value for each row.
    singles: tuple[str, ...]  # One value for all rows.
    literals: tuple[tuple[str, str], ...] = ()  # Each attribute with its SQL.
    prefix: str = ""  # For the parameters' names, where two batches share a statement.

    def values(self) -> dict[str, str]:
        """The SQL of each attribute's value."""
        values = {name: f'CAST(r."{name}" AS {self._type(name)})' for name in self.arrays}
        values |= {name: f"CAST(:{self.prefix}{name} AS {self._type(name)})" for name in self.singles}
        return values | dict(self.literals)

    def sources(self, **extra: str) -> list[str]:
        """What `values` selects from. `extra` names more array parameters, each with its type."""
        # Times travel as text, like every array that does not hold integers or flags.
        types = {name: self._type(name).replace("timestamptz", "text") for name in self.arrays} | extra
        arrays = [f'unnest(CAST(:{self.prefix}{name} AS {kind}[])) AS "{name}"' for name, kind in types.items()]
        return [f"(SELECT {', '.join(arrays)}) r"] if self.arrays else []

    def _type(self, attribute: str) -> str:
        return _TYPES.get(self.table.fields[attribute].get_internal_type(), "bigint")


def shape_of(batch: Batch, same: Mapping[str, Any]) -> tuple[Shape, dict[str, Any]]:
    """The batch's shape and its parameters. `same` holds the attributes whose value all rows share."""
    if len(batch.rows) == 1:
        values = {**dict(zip(batch.attributes, batch.rows[0], strict=True)), **same}
        return Shape(batch.table, (), tuple(values)), values
    return Shape(batch.table, batch.attributes, tuple(same)), {**transpose(batch.attributes, batch.rows), **same}


def transpose(names: tuple[str, ...], rows: list[Row]) -> dict[str, list[Any]]:
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


@lru_cache(maxsize=256)
def insert_sql(shape: Shape) -> str:
    return _insert(shape.table, shape.values(), shape.sources())


@lru_cache(maxsize=256)
def update_sql(shape: Shape) -> str:
    values = shape.values()
    key = values.pop("id")
    changes = ", ".join(f"{shape.table.column(name)} = {value}" for name, value in values.items())
    return f"UPDATE {shape.table} t SET {changes}{_from(shape.sources())} WHERE t.id = ANY(ARRAY[{key}])"


@lru_cache(maxsize=64)
def each_sql(sql: str, names: tuple[str, ...], types: tuple[type, ...]) -> str:
    """A query that runs `sql` once for each place in its array parameters."""
    kinds = ("text" if kind is str else "bigint" for kind in types)
    arrays = ", ".join(f"CAST(:{name} AS {kind}[])" for name, kind in zip(names, kinds, strict=True))
    inner = parameters_as_columns(sql, "given")
    return f"SELECT found.* FROM unnest({arrays}) given ({', '.join(names)}), LATERAL ({inner}) found"


def pairs_statement(pairs: Pairs) -> tuple[str, dict[str, Any]]:
    """One statement that inserts both batches, and returns the identity and id of each parent that was stored."""
    params: dict[str, Any] = {}
    parents, children = _compact(pairs.parents, "parent_", params), _compact(pairs.children, "child_", params)
    if children.arrays:
        params["child_identity"] = params[f"parent_{pairs.identity}"]
    return _pairs_sql(parents, children, pairs.link, pairs.identity, pairs.from_now), params


def _compact(batch: Batch, prefix: str, params: dict[str, Any]) -> Shape:
    """Add the batch's parameters to `params`.

    Most of a single new row is blanks. As literals, they spare the driver more work than the insert itself takes.
    """
    shape, values = shape_of(batch, {})
    singles, literals = [], []
    for name, value in values.items():
        literal = None if shape.arrays else _BLANKS.get((type(value), value))
        if literal is None:
            params[prefix + name] = value
            singles.append(name)
        elif value is not None:
            literals.append((name, literal))
    return Shape(batch.table, shape.arrays, () if shape.arrays else tuple(singles), tuple(literals), prefix)


@lru_cache(maxsize=64)
def _pairs_sql(parents: Shape, children: Shape, link: str, identity: str, from_now: bool) -> str:
    values = {
        name: f"NOW_US + {value}" if from_now and name in children.table.moments else value
        for name, value in children.values().items()
    }
    child = _insert(children.table, values | {link: "parent.id"}, ["parent", *children.sources(identity="text")])
    if children.arrays:
        child += f" WHERE r.identity = parent.{identity}"
    return (
        f"WITH parent AS ({insert_sql(parents)} ON CONFLICT DO NOTHING RETURNING id, {identity}),"
        f" child AS ({child}) SELECT {identity}, id FROM parent"
    )


def _insert(table: Table, values: dict[str, str], sources: list[str]) -> str:
    return f"INSERT INTO {table} ({table.columns(tuple(values))}) SELECT {', '.join(values.values())}{_from(sources)}"


def _from(sources: list[str]) -> str:
    return f" FROM {', '.join(sources)}" if sources else ""
