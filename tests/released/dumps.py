"""Saves what Redis and a SQLite database hold as text, and puts it back as if no time had gone."""

import contextlib
import sqlite3
import time

import redis

_DAY = 86_400
_TIME_COLUMNS = {"expires", "deadline"}


def dump_redis(url):
    found = {}
    with redis.Redis.from_url(url, decode_responses=True) as client:
        for key in sorted(client.scan_iter()):
            kind = client.type(key)
            if kind == "string":
                value = client.get(key)
            elif kind == "hash":
                value = client.hgetall(key)
            elif kind == "list":
                value = client.lrange(key, 0, -1)
            else:
                value = sorted(client.smembers(key))
            found[key] = {"type": kind, "expires": client.ttl(key) > 0, "value": value}
    return found


def restore_redis(url, dump):
    with redis.Redis.from_url(url) as client:
        for key, entry in dump.items():
            if entry["type"] == "string":
                client.set(key, entry["value"])
            elif entry["type"] == "hash":
                client.hset(key, mapping=entry["value"])
            elif entry["type"] == "list":
                client.rpush(key, *entry["value"])
            else:
                client.sadd(key, *entry["value"])
            if entry["expires"]:
                client.expire(key, _DAY)


def dump_database(path):
    """The statements that make the tables, and the rows of each."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        made = connection.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL")
        dump = {"time": time.time(), "schema": [], "rows": []}
        for kind, name, statement in made.fetchall():
            dump["schema"].append(" ".join(statement.split()))
            for row in connection.execute(f"SELECT * FROM {name}") if kind == "table" else ():
                dump["rows"].append([name, *map(_as_json, row)])
    return dump


def restore_database(path, dump):
    passed = time.time() - dump["time"]
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        for statement in dump["schema"]:
            connection.execute(statement)
        for table, *row in dump["rows"]:
            places = ",".join("?" * len(row))
            connection.execute(f"INSERT INTO {table} VALUES ({places})", [*map(_from_json, row)])
        for table in {table for table, *_ in dump["rows"]}:
            columns = {column[1] for column in connection.execute(f"PRAGMA table_info({table})")}
            for column in columns & _TIME_COLUMNS:
                connection.execute(f"UPDATE {table} SET {column} = {column} + ?", [passed])
            if "leased_until" in columns:
                connection.execute(f"UPDATE {table} SET leased_until = 0")


def _as_json(value):
    """A blob becomes the characters that have its bytes' numbers, so that its JSON can be read."""
    return {"blob": value.decode("latin-1")} if isinstance(value, bytes) else value


def _from_json(value):
    return value["blob"].encode("latin-1") if isinstance(value, dict) else value
