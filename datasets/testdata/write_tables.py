"""Writes one table, shaped like code_contests with odd columns added, as JSON Lines and in each kind of Parquet."""

import datetime
import decimal
import json
import random
import sys
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

rng = random.Random(1)


def maybe(value: Any) -> Any:
    return None if rng.random() < 0.2 else value


def tests(count: int) -> dict[str, list[str]]:
    return {side: [f'{rng.random()} "é"\r\n' * rng.randrange(9) for _ in range(count)] for side in ("input", "output")}


rows = [
    {
        "name": f"p{i}",
        "description": "Add.",
        "public_tests": tests(rng.randrange(1, 4)),
        "private_tests": tests(rng.choice([0, 0, 0, 150])),
        "generated_tests": maybe(tests(2)),
        "solutions": {"language": [2, 3], "solution": ["int main(){}", f"print({i})"]},
        "time_limit": maybe({"seconds": 2, "nanos": 0}),
        "grid": maybe([maybe([maybe(k) for k in range(rng.randrange(3))]) for _ in range(rng.randrange(3))]),
        "chat": [maybe({"role": "user", "parts": maybe(["a"] * rng.randrange(3))}) for _ in range(rng.randrange(3))],
        "counts": maybe({key: maybe(1) for key in "ab"[: rng.randrange(3)]}),
        "score": maybe(rng.choice([1.0, 0.25, 1e-7, 1e22])),
        "big": 2**64 - 1,
        "price": decimal.Decimal("-1.25"),
        "day": datetime.date(2024, 2, 29),
        "flag": maybe(i % 2 == 0),
        "nothing": None,
    }
    for i in range(120)
]
with open(sys.argv[1] + "/rows.jsonl", "w") as out:
    for row in rows:
        print(json.dumps({**row, "price": -1.25, "day": "2024-02-29"}), file=out)

types = {"counts": pa.map_(pa.string(), pa.int8()), "big": pa.uint64(), "description": pa.large_string()}
table = pa.table({name: pa.array([row[name] for row in rows], types.get(name)) for name in rows[0]})
kinds: dict[str, dict[str, Any]] = {
    "snappy": {},
    "zstd": {"data_page_version": "2.0", "data_page_size": 512, "write_batch_size": 7, "write_page_index": True},
    "gzip": {"use_compliant_nested_type": False, "row_group_size": 50},
    "none": {"use_dictionary": False, "data_page_size": 512, "write_batch_size": 7},
    "brotli": {"version": "1.0", "compression_level": 1},
    "lz4": {"write_page_checksum": True},
}
for codec, options in kinds.items():
    pq.write_table(table, f"{sys.argv[1]}/{codec}.parquet", compression=codec, **options)
with pq.ParquetWriter(sys.argv[1] + "/empty-group.parquet", table.schema) as writer:
    for part in (table[:0], table, table[:0]):
        writer.write_table(part)
