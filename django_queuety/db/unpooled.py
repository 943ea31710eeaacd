"""Connections to PostgreSQL that no pool in this process ever holds, whatever the project's backend."""

from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql.base import DatabaseWrapper

from django_queuety import compat
from django_queuety.db.reuse.base import driver_of

# A cut network must show as an error within seconds, not after the kernel's two hours.
NETWORK_LIMITS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 5,
    "tcp_user_timeout": 15_000,
}
_PSYCOPG_ARGUMENTS = ("context", "cursor_factory", "prepare_threshold")  # The other parameters are libpq's.


def parameters_of(driver: psycopg.Connection[Any]) -> dict[str, Any]:
    """What it takes to open another connection like this one."""
    return NETWORK_LIMITS | driver.info.get_parameters() | {"password": driver.info.password or None}


def keep_out_of_pools(wrapper: BaseDatabaseWrapper, project_settings: dict[str, Any]) -> None:
    """Make the wrapper open and close its connection itself.

    The backend still gives the parameters and sets the session up, and `connection_created` is still sent.
    """
    compat.use_plain_connection(wrapper, DatabaseWrapper, partial(_connect, wrapper, project_settings))


def _connect(wrapper: Any, project_settings: dict[str, Any], params: dict[str, Any]) -> psycopg.Connection[Any]:
    wrapper.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    try:
        return psycopg.connect(**params)
    except psycopg.Error as error:
        adds_nothing = type(wrapper).get_new_connection is DatabaseWrapper.get_new_connection
        if adds_nothing or isinstance(error, psycopg.errors.ConnectionTimeout):
            raise
        learned = _learn_parameters(type(wrapper)(project_settings, wrapper.alias))
        if learned is None:
            raise
    return psycopg.connect(**{name: params[name] for name in _PSYCOPG_ARGUMENTS if name in params}, **learned)


def _learn_parameters(ordinary: BaseDatabaseWrapper) -> dict[str, Any] | None:
    """Some backends add a token only as they connect. Let this one connect, and hand its connection back unused."""
    with suppress(Exception):  # A pool has errors of its own, and the first error says more.
        ordinary.connection = ordinary.get_new_connection(ordinary.get_connection_params())
        try:
            return parameters_of(driver_of(ordinary))
        finally:
            ordinary.close()
    return None
