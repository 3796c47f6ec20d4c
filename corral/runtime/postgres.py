"""Connects to PostgreSQL through libpq, so that a URL means what it means to psql."""

import os
import ssl
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from corral.errors import SetupError


def postgres_engine(url: str, timeout_seconds: int) -> AsyncEngine:
    """Return an engine that also works behind a pooler which shares connections by transaction."""
    try:
        import psycopg
        from psycopg.conninfo import conninfo_to_dict
    except ImportError as error:
        raise SetupError.missing_extra("A PostgreSQL database", "postgres") from error
    try:
        stated = conninfo_to_dict(url)
    except psycopg.Error as error:  # Its message may quote a part of the password.
        raise _invalid_url() from error
    if not all(port.isdecimal() for port in str(stated.get("port", "")).split(",") if port):
        raise _invalid_url()
    # Without these, a query would wait for a quarter of an hour on a network that has gone.
    defaults = {"keepalives_idle": timeout_seconds, "tcp_user_timeout": 2000 * timeout_seconds}
    parameters: dict[str, Any] = defaults | stated | {"client_encoding": "utf8"}
    if stated.get("sslrootcert", os.environ.get("PGSSLROOTCERT")) == "system":
        _use_system_certificates()

    async def connect() -> Any:
        # A prepared statement lives in one of a pooler's connections, and not in the next.
        return await psycopg.AsyncConnection.connect(prepare_threshold=None, **parameters)

    engine = create_async_engine(
        "postgresql+psycopg://",
        async_creator=connect,
        hide_parameters=True,
        max_overflow=0,
        pool_pre_ping=True,
    )

    @event.listens_for(engine.sync_engine, "begin")
    def bound_locks(connection: Connection) -> None:
        # A gateway that freezes in a transaction must not keep its jobs' rows locked.
        if connection.get_execution_options().get("writes"):
            setting = f"idle_in_transaction_session_timeout = '{timeout_seconds}s'"
            connection.exec_driver_sql(f"SET LOCAL {setting}")

    return engine


def _invalid_url() -> SetupError:
    return SetupError(
        "--database is not a URL that psql takes. Check its port and the names of its "
        "parameters, and percent-encode its password."
    )


def _use_system_certificates() -> None:
    """Show the OpenSSL in psycopg's wheel where this system keeps its certificates."""
    paths = ssl.get_default_verify_paths()
    for variable, path in {"SSL_CERT_FILE": paths.cafile, "SSL_CERT_DIR": paths.capath}.items():
        if path:
            os.environ.setdefault(variable, path)
