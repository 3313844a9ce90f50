"""The files that a published corpus carries beside its shards, such as its README, and which are not its text."""

import re
from collections.abc import Sequence
from pathlib import Path

from regrow.data.formats.documents import holds_records
from regrow.data.paths import plain_name

_OF_DATA_TOOLS = re.compile(r"dataset_(infos?|dict)\.json|_success|_(common_)?metadata|_(started|committed)_\d+")
_BESIDE_SHARDS = re.compile(
    r"""
    (readme|licen[cs]e|copying|notice|citation|changelog|datasheet|data(set)?[-_]?card)
        ([-_][\w-]+(\.\d+)?)?(\.(md|txt|rst|html|pdf|cff|bib))?
    | (.*[-_.])?(checksums?|(md5|sha\d+)(sums?)?)(\.(txt|json))?
    | (.*[-_.])?(metadata|manifest|stats|statistics|schema|croissant)\.json
    | (config|features|index|info|meta|state)\.json
    | (manifest|metadata|urls)(\.(txt|csv|jsonl))?
    | .*\.(py|sh|ipynb|ya?ml|toml|lock|crc|png|jpe?g|gif|svg)
    """,
    re.VERBOSE,
)


def metadata_among(files: Sequence[Path], paths: Sequence[Path]) -> list[Path]:
    """Those of the `files` found under `paths` that describe a corpus. A file that `paths` names is never one.

    Only a folder with JSON Lines or Parquet has a README or scripts of that kind. In any other they may be the text.
    """
    named = set(paths)
    found = [file for file in files if file not in named]
    by_tools = {file for file in found if _OF_DATA_TOOLS.fullmatch(plain_name(file.name))}
    by_name = {file for file in found if _BESIDE_SHARDS.fullmatch(plain_name(file.name))}
    shards = [file for file in found if holds_records(file) and file not in by_tools and file not in by_name]
    published = named & {
        folder for parent in {shard.parent for shard in shards} for folder in (parent, *parent.parents)
    }
    return [file for file in found if file in by_tools or (file in by_name and published.intersection(file.parents))]
