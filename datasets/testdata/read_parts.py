"""Check that pyarrow, pandas and DuckDB see the rows that part_test.go wrote."""

import json
import sys
from datetime import UTC, datetime

import duckdb
import pandas  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]

folder = sys.argv[1]

table = pyarrow.parquet.read_table(folder)
table.validate(full=True)
assert str(table.schema.field("started_at").type) == "timestamp[us, tz=UTC]"
assert table.schema.metadata[b"rollfarm.schema_version"] == b"1"
scored, failed, _ = table.to_pylist()
assert (scored["reward"], scored["passed"], scored["exit_code"]) == (0.0, False, 0)
assert scored["stdout"] == "a\ufffd\x00b"
assert scored["patch"] == b"\xff\x00"
assert scored["artifacts"] == [{"path": "p", "data": b"\x00\xff"}]
assert scored["metrics"] == [{"name": "m", "value": 0.0}]
assert scored["started_at"] == datetime(2026, 1, 2, 3, 4, 5, 6, tzinfo=UTC)
assert scored["error"] is None
for column in [
    "reward",
    "passed",
    "verdict",
    "agent_status",
    "exit_code",
    "patch",
    "started_at",
]:
    assert failed[column] is None, column
assert failed["tests"] == []

frame = pandas.read_parquet(folder)
assert frame["reward"].isna().tolist() == [False, True, True]
assert [json.loads(m) for m in frame["metadata"]] == [
    {"expected": True},
    {},
    {"raw": "{cut"},
]

rows = duckdb.execute(
    "select reward, stdout, patch, tests[1].message, epoch_us(started_at) from read_parquet(?) order by rollout_id",
    [folder + "/part-*.parquet"],
).fetchall()
assert rows == [
    (0.0, "a\ufffd\x00b", b"\xff\x00", "\ufffd", 1767323045000006),
    (None, "", None, None, None),
    (None, "", b"", None, None),
], rows
