"""Shards of a corpus, written by the libraries of their formats."""

import gzip
import json

import duckdb

from regrow.data.formats.opening import zstd


def json_lines(texts):
    return "".join(json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(texts)).encode()


def write_parquet(path, query, parameters=None, **options):
    with duckdb.connect() as database:
        database.sql(query, params=parameters).write_parquet(str(path), **options)
    return path


def write_shard(path, texts):
    """In the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        return write_parquet(path, "SELECT {'source': 'web'} AS meta, unnest(?::VARCHAR[]) AS text", [texts])
    path.write_bytes({".gz": gzip.compress, ".zst": zstd.compress}.get(path.suffix, bytes)(json_lines(texts)))
    return path
