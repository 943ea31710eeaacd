"""What PostgreSQL's errors mean to the engine. `Session` defines the three kinds, and no error is of two."""

import psycopg

# A lock timeout, a deadlock, and a serialization failure.
_CONTENTION = ("55P03", "40P01", "40001")
# A broken connection, a shutdown, `idle_in_transaction_session_timeout`, and `transaction_timeout`.
_OUTAGES = ("08", "57P", "25P03", "25P04")
# The classes of error that would stop any transaction: those of the session, the schema, rights and the server's
# resources. Refusals cannot be listed in their place, because a project's trigger may raise a state of its own making.
_ABOUT_NO_ROW = ("0A", "25", "26", "28", "3D", "3F", "40", "42", "53", "55", "57", "58", "F0")
# Within those classes, running out of memory and `statement_timeout` both come of rows that are too large.
_TOO_LARGE = ("53200", "57014")


def is_outage(error: BaseException | None) -> bool:
    if not isinstance(error, psycopg.Error):
        return False
    if error.sqlstate is None:  # The server said nothing, so the error is the driver's or libpq's own.
        return isinstance(error, psycopg.OperationalError) or error.pgresult is not None
    # Whatever its state, a fatal error ends the session. Poolers give only the severity that could be translated.
    severity = error.diag.severity_nonlocalized or error.diag.severity
    return severity in ("FATAL", "PANIC") or error.sqlstate.startswith(_OUTAGES)


def is_contention(error: BaseException | None) -> bool:
    return _state_if_connected(error) in _CONTENTION


def is_refusal(error: BaseException | None) -> bool:
    state = _state_if_connected(error)
    return state is not None and (state in _TOO_LARGE or not state.startswith(_ABOUT_NO_ROW))


def _state_if_connected(error: BaseException | None) -> str | None:
    return error.sqlstate if isinstance(error, psycopg.Error) and not is_outage(error) else None
