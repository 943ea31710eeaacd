"""What the writers of rows know about a table. It all comes from the table's model."""

from typing import Any, NamedTuple

from django.db import models

Row = tuple[Any, ...]


class MomentField(models.BigIntegerField):
    """A moment on the database's clock, in microseconds since 1970."""

    def deconstruct(self) -> Any:
        """To a migration it is a plain integer, so that marking a column as a moment alters no table."""
        name, _, arguments, options = super().deconstruct()
        return name, "django.db.models.BigIntegerField", arguments, options


class Table:
    """In an f-string it gives its name. Rows are described by the model's attribute names."""

    def __init__(self, model: type[models.Model]) -> None:
        self.name = model._meta.db_table
        self.fields: dict[str, Any] = {field.attname: field for field in model._meta.concrete_fields}
        self.moments = frozenset(name for name, field in self.fields.items() if isinstance(field, MomentField))
        self.texts = frozenset(name for name, field in self.fields.items() if isinstance(field, models.TextField))

    def __str__(self) -> str:
        return self.name

    def column(self, attribute: str) -> str:
        return f'"{self.fields[attribute].column}"'

    def columns(self, attributes: tuple[str, ...], alias: str = "") -> str:
        """A list for SELECT or INSERT."""
        return ", ".join(f"{alias}{alias and '.'}{self.column(attribute)}" for attribute in attributes)


class Batch(NamedTuple):
    """Rows for one table."""

    table: Table
    attributes: tuple[str, ...]
    rows: list[Row]


class Pairs(NamedTuple):
    """New rows of two tables. Each row of `children` belongs to the row of `parents` in the same place."""

    parents: Batch
    children: Batch
    link: str  # The children's foreign key. The writer fills it in.
    identity: str  # An attribute that tells the parents apart before they have ids.
    from_now: bool  # The children's moments count from 0, and the database is to add its clock to them.
