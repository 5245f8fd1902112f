#!/usr/bin/python3
"""Reads a slot with psycopg2, acknowledges a part, reconnects and gets exactly the rest."""

import select
import sys
import time
from typing import Any

import psycopg2
from psycopg2.extras import LogicalReplicationConnection, ReplicationCursor

OPTIONS = {"include-xids": "0", "skip-empty-xacts": "1"}


def transaction(stream: ReplicationCursor) -> tuple[list[str], int]:
    """The changes of the next transaction, and where it ends."""
    lines: list[str] = []
    while True:
        message = stream.read_message()
        if message is None:
            select.select([stream], [], [], 1)
        elif message.payload == "COMMIT":
            return lines[1:], message.data_start
        else:
            lines.append(message.payload)


def insert(number: int) -> list[str]:
    return [f"table public.t: INSERT: id[integer]:{number} note[text]:'é'"]


def main(conninfo: str) -> None:
    ordinary = psycopg2.connect(conninfo)
    sql = ordinary.cursor()

    def run(statement: str, *values: Any) -> Any:
        sql.execute(statement, values)
        rows = sql.fetchall() if sql.description else None
        ordinary.commit()
        return rows

    def await_slot(condition: str, *values: Any) -> None:
        query = f"SELECT 1 FROM pg_replication_slots WHERE slot_name = 'py' AND {condition}"
        while not run(query, *values):
            time.sleep(0.02)

    def connect() -> ReplicationCursor:
        return psycopg2.connect(conninfo, connection_factory=LogicalReplicationConnection).cursor()

    run("CREATE TABLE t (id int, note text)")
    stream = connect()
    stream.create_replication_slot("py", output_plugin="test_decoding")
    assert stream.fetchone()[2], "a snapshot is exported"
    stream.start_replication("py", decode=True, options=OPTIONS)
    for number in range(3):
        run("INSERT INTO t VALUES (%s, 'é')", number)

    changes, end = transaction(stream)
    assert changes == insert(0), changes
    assert transaction(stream)[0] == insert(1)
    stream.send_feedback(flush_lsn=end, force=True)
    await_slot("confirmed_flush_lsn - '0/0' = %s", end)
    stream.connection.close()
    await_slot("NOT active")

    stream = connect()
    stream.start_replication("py", decode=True, options=OPTIONS)
    assert [transaction(stream)[0] for _ in range(2)] == [insert(1), insert(2)]
    stream.connection.close()
    await_slot("NOT active")
    connect().drop_replication_slot("py")
    print("resumed")


if __name__ == "__main__":
    main(sys.argv[1])
