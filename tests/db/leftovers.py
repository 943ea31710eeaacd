"""What the engine could leave in a session that others go on to use."""

_LEFTOVERS = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('TimeZone', 'client_encoding')
        AND setting IS DISTINCT FROM reset_val AND (name <> 'application_name' OR setting ~ 'queuety')
    UNION ALL SELECT 'LISTEN' FROM pg_listening_channels()
    UNION ALL SELECT DISTINCT 'prepared statements' FROM pg_prepared_statements WHERE name ^@ 'queuety'
"""


def leftovers(connection):
    """It takes a connection of Django's or of psycopg's."""
    with connection.cursor() as cursor:
        cursor.execute(_LEFTOVERS)
        return {name for (name,) in cursor.fetchall()}
