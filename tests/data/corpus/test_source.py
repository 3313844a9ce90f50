"""Tokenising many shards: on any number of cores, interrupted or not, it gives the same tokens, once."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import tokenizers
from corpus_files import write_shard
from language_cases import prose

from regrow import InputError
from regrow.data.corpus import progress, source, threads
from regrow.data.corpus.source import Source
from regrow.tasks.language.data import text_corpus
from regrow.tasks.language.tokenizer import ByteTokenizer, SubwordTokenizer, train_bpe

NAMES = ["0.jsonl.zst", "1.json.gz", "2.jsonl", "3.parquet"]
SHARDS = [[prose(2, seed=4 * shard + row) for row in range(4)] for shard in range(3)] + [[prose(500), "end"]]
AS_BYTES = b"".join(b"\xff" + text.encode() for shard in SHARDS for text in shard)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Each piece is a batch, and has a bookmark after it."""
    monkeypatch.setattr(source, "_BATCH_CHARACTERS", 1)
    monkeypatch.setattr(source, "_CHARACTERS_BETWEEN_BOOKMARKS", 1)
    monkeypatch.setattr(threads, "_cores", lambda: 1)
    return [write_shard(tmp_path / name, texts) for name, texts in zip(NAMES, SHARDS, strict=True)]


def source_of(files, place="corpus"):
    return Source.of(files, "data.path", place, "text", show_progress=True)


class Counting:
    """Stands in for a tokenizer's `encode`, and is interrupted once it has had `most` pieces."""

    def __init__(self, encode, most=None):
        self.encode, self.most, self.texts = encode, most, []

    def __call__(self, texts):
        if len(self.texts) == self.most:
            raise KeyboardInterrupt
        self.texts += texts
        return self.encode(texts)


def tokenised(text, tokenizer, most=None):
    """The corpus, or None if it was interrupted, and the pieces that were tokenised."""
    counting = Counting(tokenizer.encode, most)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(tokenizer), "encode", counting)
        try:
            return text_corpus(text, tokenizer), counting.texts
        except KeyboardInterrupt:
            return None, counting.texts


@pytest.mark.parametrize(("cores", "batch"), [(1, 1), (5, 1), (3, 2**17)])
def test_cores_and_batches_give_the_librarys_tokens(files, monkeypatch, cores, batch):
    monkeypatch.setattr(threads, "_cores", lambda: cores)
    monkeypatch.setattr(source, "_BATCH_CHARACTERS", batch)
    definition = train_bpe([prose()], 290)
    library = tokenizers.Tokenizer.from_buffer(definition)
    corpus = text_corpus(source_of(files), SubwordTokenizer(definition, "bpe", marks=b"[0, 1]"))
    expected = [token for shard in SHARDS for text in shard for token in [0, 1, *library.encode(text).ids]]
    assert corpus["tokens"].tolist() == expected[1:]
    assert corpus["bytes"].sum() == sum(len(text.encode()) for shard in SHARDS for text in shard)


def test_all_cores_work_at_once_and_little_is_read_ahead(monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 4)
    together, items = threading.Barrier(4, timeout=60), iter(range(100))
    results = threads.on_all_cores(lambda item: (together.wait(), item)[1], items)
    assert (next(results), next(items)) == (0, 8)
    results.close()


def test_interrupted_after_every_piece_it_tokenises_each_once(files):
    """The tokenizer drops white space, so the bytes of a blank document are carried over an interruption."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = SubwordTokenizer(words.to_str().encode(), "words", marks=b"[2, 3]")
    write_shard(files[1], ["the", "   ", "\n", "the end"])
    whole, pieces = tokenised(source_of(files, "whole"), tokenizer)
    attempts = [tokenised(source_of(files), tokenizer, most=1) for _ in pieces]
    assert [texts for _, texts in attempts] == [[piece] for piece in pieces]
    assert attempts[-1][0].digest == whole.digest


@pytest.mark.parametrize(
    ("name", "damage", "kept"),
    [
        ("tokens", lambda content: content + b"written after the last bookmark", 6),
        ("tokens", lambda content: content[:-1], 5),
        ("tokens", lambda content: content[:-1] + b"\0", 5),
        ("tokens", lambda content: bytes(len(content)), 0),
        ("bookmarks.jsonl", lambda content: content[:-1], 5),
        ("bookmarks.jsonl", lambda content: content[:-20] + bytes(40), 5),
    ],
)
def test_what_a_power_cut_destroyed_is_done_again(files, cache, name, damage, kept):
    tokenised(source_of(files), ByteTokenizer(), most=6)
    [file] = cache.rglob(name)
    file.write_bytes(damage(file.read_bytes()))
    assert tokenised(source_of(files), ByteTokenizer(), most=1)[1] == [(SHARDS[0] + SHARDS[1])[kept]]
    assert tokenised(source_of(files), ByteTokenizer())[0]["tokens"].tobytes() == AS_BYTES


def test_mending_a_shard_keeps_the_work_on_those_before_it(files):
    files[2].write_text("".join(json.dumps({"text": "wrong"}) + "\n" for _ in range(9)) + '{"text": "cut')
    with pytest.raises(InputError, match=r"2\.jsonl, line 10 is not JSON"):
        tokenised(source_of(files), ByteTokenizer())
    write_shard(files[2], SHARDS[2])
    corpus, pieces = tokenised(source_of(files), ByteTokenizer())
    assert (corpus["tokens"].tobytes(), pieces[0]) == (AS_BYTES, SHARDS[2][0])


def test_a_change_to_an_earlier_shard_discards_the_work_after_it(files):
    tokenised(source_of(files), ByteTokenizer(), most=10)
    write_shard(files[0], ["new"])
    tokens = tokenised(source_of(files), ByteTokenizer())[0]["tokens"].tobytes()
    assert tokens == b"\xffnew\xff" + AS_BYTES.split(b"\xff", 5)[5]


def test_a_cut_falls_in_the_right_shard_and_each_side_reads_only_its_own(tmp_path, monkeypatch):
    shards = [["aa bb"], [None], ["cc dd", "ee"], ["ff"]]
    whole = source_of([write_shard(tmp_path / f"{index}.jsonl", texts) for index, texts in enumerate(shards)])
    assert whole.characters() == 12
    for place in range(12):
        sides = [" ".join(piece.text for piece in side.pieces("Reading")).split() for side in whole.cut_at(place)]
        words = ["aa", "bb", "cc", "dd", "ee", "ff"]
        assert sides == [words[: place // 2], words[place // 2 :]]
    read = []
    monkeypatch.setattr(source, "read_pieces", lambda files, *_: read.append(files[0].stem) or iter(()))
    assert [list(side.pieces("Reading")) for side in whole.cut_at(6)] == [[], []]
    assert read == ["0", "1", "2", "2", "3"]


@pytest.mark.parametrize("enabled", [True, False])
def test_without_a_terminal_progress_comes_as_lines(monkeypatch, capsys, enabled):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    clock = itertools.count(step=6)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with progress.showing_bytes("Tokenising", 10**6, 9 * 10**6, enabled=enabled) as advance:
        for _ in range(4):
            advance(2 * 10**6)
    assert capsys.readouterr().err == "Tokenising: 5 of 9 MB\nTokenising: 9 of 9 MB\n" * enabled


PROCESS = """
import os, pathlib, signal, sys
from regrow.data.corpus import source
from regrow.tasks.language.data import text_corpus
from regrow.tasks.language.tokenizer import ByteTokenizer

source._BATCH_CHARACTERS = source._CHARACTERS_BETWEEN_BOOKMARKS = 1
add, added = source.ArrayWriter.add, []

def add_or_die(writer, part):
    add(writer, part)
    added.append(part)
    if len(added) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

source.ArrayWriter.add = add_or_die
text = source.Source.of(list(map(pathlib.Path, sys.argv[2:])), "data.path", "corpus", "text", show_progress=False)
print(text_corpus(text, ByteTokenizer())["tokens"].tobytes().hex(), len(added))
"""


@pytest.mark.slow
def test_after_a_kill_one_of_the_processes_that_start_together_does_the_rest(files):
    def start(dies_at):
        command = [sys.executable, "-c", PROCESS, str(dies_at), *map(os.fspath, files)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with start(7) as killed:
        assert killed.wait() == -signal.SIGKILL
    with start(0) as one, start(0) as other:
        tokens, added = zip(*(process.communicate()[0].split() for process in (one, other)), strict=True)
    pieces = len(list(source_of(files).pieces("Counting")))
    assert (set(tokens), sorted(map(int, added))) == ({AS_BYTES.hex()}, [0, pieces - 6])
