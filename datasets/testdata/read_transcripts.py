"""Check that pyarrow, pandas and DuckDB see what transcripts_test.go wrote."""

import sys

import duckdb
import pandas  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]

folder = sys.argv[1]
side = folder + "/_transcripts"

table = pyarrow.parquet.read_table(side)
table.validate(full=True)
assert table.schema.metadata[b"rollfarm.schema_version"] == b"1"
assert "map<" not in str(table.schema)
talked, silent = table.to_pylist()
user, assistant, tool = talked["messages"]
assert (user["content"], user["prompt_tokens"]) == ("a\ufffd\x00", None)
assert assistant["tool_calls"] == [{"id": "1", "name": "shell", "arguments": "{\ufffd"}]
assert assistant["completion_tokens"] == 0
assert assistant["logprobs"] == [
    {
        "token": "\ufffd",
        "bytes": b"\xc3",
        "logprob": 0.0,
        "top": [{"token": "x", "logprob": -1.5}, {"token": "y", "logprob": None}],
    },
    {"token": "b", "bytes": None, "logprob": None, "top": []},
]
assert (tool["tool_call_id"], tool["content"]) == ("1", "")
assert (silent["messages"], silent["tools"]) == ([], None)

joined = pandas.read_parquet(folder).merge(pandas.read_parquet(side), on="rollout_id")
assert [len(m) for m in joined["messages"]] == [3, 0]
assert joined["prompt_tokens"].isna().tolist() == [False, True]

rows = duckdb.execute(
    "select completion_tokens, messages[2].logprobs[1].top[1].logprob"
    " from read_parquet(?) r join read_parquet(?) t using (rollout_id) order by rollout_id",
    [folder + "/*.parquet", side + "/*.parquet"],
).fetchall()
assert rows == [(0, -1.5), (None, None)], rows
