"""Triggers that make a real database refuse chosen writes."""

from contextlib import contextmanager

from django.db import connection

MESSAGE = "a rule forbids it"


@contextmanager
def refusing(model, event, condition):
    """`with refusing(Job, "UPDATE", "NEW.stored_output = '1'")` refuses those updates until the block ends."""
    table = model._meta.db_table
    name = f"refuse_{table}_{event}".lower()
    start = f"CREATE TRIGGER {name} BEFORE {event} ON {table} FOR EACH ROW WHEN ({condition})"
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            body = f"BEGIN RAISE EXCEPTION '{MESSAGE}'; END"
            cursor.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
            cursor.execute(f"{start} EXECUTE FUNCTION {name}()")
        else:
            cursor.execute(f"{start} BEGIN SELECT RAISE(ABORT, '{MESSAGE}'); END")
    try:
        yield
    finally:
        with connection.cursor() as cursor:
            is_postgresql = connection.vendor == "postgresql"
            cursor.execute(f"DROP FUNCTION {name} CASCADE" if is_postgresql else f"DROP TRIGGER {name}")
