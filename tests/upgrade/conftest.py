from tests.support.databases import empty_database  # noqa: F401
