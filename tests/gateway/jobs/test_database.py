"""The schema, and what a gateway does while its database fails."""

import asyncio
import contextlib
import sqlite3

import pytest
import trustme
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import text

from corral.errors import SetupError, StoreUnavailable
from corral.gateway.storage import tables
from corral.runtime.database import Database
from harness.batches import batch_when, chat_body, lines_of, start_batch
from harness.cluster import metric
from harness.processes import wait_until
from tests.support.lasting import gateway_on, sql, with_database


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
def test_the_migrations_make_the_tables_that_the_code_uses(database):
    def differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": "corral_version"})
        return compare_metadata(context, tables.metadata)

    assert with_database(database, lambda opened: opened.read(differences)) == []


@pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
def test_usage_from_before_teams_and_prices_is_kept(database):
    def make_version_2(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "corral.gateway.storage:migrations")
        command.upgrade(config, "2")
        old = "'2020-02-29', 'hash', 'ann', 'smol', 'gone', 5, 50, 6, 7"
        connection.execute(text(f"INSERT INTO usage VALUES ({old})"))

    async def open_as_released():
        async with contextlib.aclosing(Database(database, lambda _: False, make_version_2)) as old:
            await old.open()

    asyncio.run(open_as_released())
    assert sql(database, "SELECT * FROM usage") == [
        ("2020-02-29", "hash", "ann", "", "smol", "gone", "", 5, 50, 6, 7, 0)
    ]


@pytest.mark.parametrize(
    "url",
    [
        *("mysql://ann:secret@db/x", "corral.db", "sqlite://", "sqlite:///:memory:"),
        *("postgresql://ann:secret/1@db/x", "postgresql://ann:secret@db/x?colour=red"),
    ],
)
def test_a_wrong_url_is_refused_without_repeating_it(url):
    with pytest.raises(SetupError, match="--database is not") as refusal:
        with_database(url, None)
    assert "secret" not in str(refusal.value)


def test_a_url_means_what_it_means_to_psql(postgres, postgres_url, tmp_path, monkeypatch):
    authority = trustme.CA()
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    path = postgres.add_file("server.pem", pem)
    sql(postgres_url, "SET password_encryption = 'scram-sha-256'")
    sql(postgres_url, "CREATE ROLE ann LOGIN SUPERUSER PASSWORD 'secret'")
    rules = postgres.add_file("strict.conf", b"hostssl all all 127.0.0.1/32 scram-sha-256")
    options = ["--ssl=on", f"--ssl-cert-file={path}", f"--ssl-key-file={path}"]
    url = postgres_url.replace("corral@", "ann:secret@")
    url += "?connect_timeout=5&channel_binding=require&sslrootcert=system&keepalives=1"
    postgres.stop()
    try:
        postgres.start(*options, f"--hba-file={rules}")
        trustme.CA().cert_pem.write_to_path(tmp_path / "system.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        with pytest.raises(StoreUnavailable):
            sql(url, "SELECT 1")
        authority.cert_pem.write_to_path(tmp_path / "system.pem")
        assert sql(url, "SELECT current_user") == [("ann",)]
    finally:
        postgres.stop()
        postgres.start()


def test_a_database_without_an_encoding_keeps_any_text(postgres):
    url = postgres.new_database("ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    assert sql(url, "SELECT 'Größe'") == [("Größe",)]


def test_behind_a_pooler_jobs_run_and_locks_are_bounded(postgres, postgres_url):
    def lock_timeout(connection):
        return connection.scalar(text("SHOW idle_in_transaction_session_timeout"))

    with postgres.pooled(postgres_url) as url, gateway_on(url) as api:
        batch = start_batch(api.client, lines_of([chat_body("smol")] * 40))
        assert batch_when(api.client, batch).request_counts.completed == 40
        assert with_database(url, lambda database: database.write(lock_timeout)) == "10s"


def check_that_only_lasting_things_fail(api, status=503):
    """Return a response that was made meanwhile."""
    assert api.say() == ("Hello there", "stop")
    first = api.ok("/v1/responses", input="Hi")
    assert api.ok("/v1/responses", input="More", previous_response_id=first["id"])["store"]
    upload = api.http.post("/v1/files", files={"file": bytes(2**21)}, data={"purpose": "batch"})
    for reply in (upload, api.post("/v1/responses", input="Hi", background=True)):
        assert reply.status_code == status and "database" in reply.json()["error"]["message"]
        assert "/" not in reply.json()["error"]["message"]
    return first


def check_that_nothing_was_lost(api, response, requests):
    wait_until(lambda: metric(api, "corral_database_up") == 1 and api.http.get("/usage").is_success)
    wait_until(lambda: (response["id"],) in sql(api.database, "SELECT id FROM responses"))
    assert api.http.get("/usage").json()["rows"][0]["requests"] == requests


def test_postgres_goes_away_in_the_middle_of_a_batch_and_comes_back(postgres, postgres_url):
    with gateway_on(postgres_url, lease_seconds=1) as api:
        api.engine.stall_after = 0
        batch = start_batch(api.client, lines_of([chat_body("smol")] * 40))
        wait_until(lambda: api.load()[0])
        postgres.stop()
        try:
            api.engine.stall_after = None
            response = check_that_only_lasting_things_fail(api)
            assert api.http.get("/usage").status_code == 503
            assert metric(api, "corral_database_up") == 0
        finally:
            postgres.start()
        wait_until(lambda: api.http.get("/v1/batches").is_success)
        assert batch_when(api.client, batch).request_counts.completed == 40
        check_that_nothing_was_lost(api, response, requests=43)


def test_a_gateway_starts_with_a_database_that_it_cannot_write(tmp_path):
    (tmp_path / "folder").write_text("A file is in the way.")
    with gateway_on(f"sqlite:///{tmp_path}/folder/corral.db") as api:
        response = check_that_only_lasting_things_fail(api)
        (tmp_path / "folder").unlink()
        check_that_nothing_was_lost(api, response, requests=3)


def test_a_database_that_takes_no_writes_can_still_be_read(sqlite_url, tmp_path):
    with (
        gateway_on(sqlite_url) as api,
        contextlib.closing(sqlite3.connect(tmp_path / "corral.db")) as other,
    ):
        file = api.client.files.create(file=b"{}", purpose="batch")
        for table in tables.metadata.tables:
            refusal = "SELECT RAISE(ABORT, 'database or disk is full')"
            other.execute(
                f"CREATE TRIGGER no_{table} BEFORE INSERT ON {table} BEGIN {refusal}; END"
            )
        response = check_that_only_lasting_things_fail(api)
        assert api.client.files.content(file.id).content == b"{}"
        for table in tables.metadata.tables:
            other.execute(f"DROP TRIGGER no_{table}")
        check_that_nothing_was_lost(api, response, requests=3)


def test_no_ordinary_request_waits_for_a_locked_database(sqlite_url, tmp_path):
    with (
        gateway_on(sqlite_url) as api,
        contextlib.closing(sqlite3.connect(tmp_path / "corral.db")) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        response = api.ok("/v1/responses", input="Hi")
        assert api.say() and api.http.get(f"/v1/responses/{response['id']}").json() == response
        assert metric(api, "corral_database_up") == 1  # No write has given up yet.
        other.rollback()
        check_that_nothing_was_lost(api, response, requests=2)


def test_with_no_database_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with gateway_on("none") as api:
        check_that_only_lasting_things_fail(api, status=400)
        assert "corral_database_up" not in api.http.get("/metrics").text
    assert list(tmp_path.iterdir()) == []
