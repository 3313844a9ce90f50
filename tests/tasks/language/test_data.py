import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from language_cases import counted, everything, prose, tiny_task
from pydantic import ValidationError

from regrow import InputError
from regrow.data.corpus import source

ASCII = bytes(range(33, 127))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def passes(monkeypatch):
    """The files of each pass over some text."""
    made, read = [], source.read_pieces
    monkeypatch.setattr(source, "read_pieces", lambda files, *rest: made.append(files) or read(files, *rest))
    return made


@pytest.mark.parametrize("lead_in", [0, 3, 7])
@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 17, 94])
def test_evaluation_scores_every_token_exactly_once(write, length, lead_in):
    task = tiny_task(path=write("train.txt", prose()), val_path=write("val.txt", ASCII[:length]), lead_in=lead_in)
    inputs, targets = everything(task.val)
    assert counted(task.val) == list(ASCII[:length])
    assert inputs[targets.tokens != -100].tolist() == [255, *ASCII[: length - 1]]
    assert (targets.tokens[1:, :lead_in] == -100).all()
    assert task.count(targets) == targets.bytes.sum() == length


def test_without_val_path_the_tail_is_held_out(write):
    path = write("text.txt", ASCII)
    task = tiny_task(path=path, holdout=0.25)
    assert counted(task.val) == list(ASCII[70:])
    assert {token for epoch in range(100) for token in counted(task.train, epoch)} == set(ASCII[:70])
    assert counted(tiny_task(path=path).val) == list(ASCII[-5:])
    assert tiny_task(path=path, holdout=0).val is None


@pytest.mark.parametrize("lead_in", [0, 3])
def test_an_epoch_trains_on_a_token_once_and_cuts_at_places_of_its_own(write, lead_in):
    train = tiny_task(path=write("text.txt", ASCII), holdout=0, lead_in=lead_in).train
    for epoch in range(10):
        inputs, targets = everything(train, epoch)
        assert bytes(counted(train, epoch)) in ASCII
        assert len(counted(train, epoch)) > len(ASCII) - 2 * 8
        assert (targets.tokens[:, :lead_in] == -100).all()
        assert targets.tokens[:, lead_in:-1].equal(inputs[:, lead_in + 1 :])
    assert len({counted(train, epoch)[0] for epoch in range(10)}) > 2


def test_a_boundary_of_no_bytes_parts_documents(write):
    records = "\n".join(json.dumps({"text": text}) for text in ["ab", "é"])
    val = tiny_task(path=write("t.txt", prose()), val_path=[write("v.jsonl", records), write("v.txt", "c")]).val
    assert counted(val) == [97, 98, 255, 0xC3, 0xA9, 255, 99]
    assert everything(val)[1].bytes.sum() == 5


def test_validation_text_inside_the_training_folder_is_not_trained_on(write):
    write("data/train.txt", "a" * 50)
    val = write("data/valid.txt", "b" * 50)
    assert set(counted(tiny_task(path=val.parent, val_path=val).train)) == {ord("a")}


@pytest.mark.parametrize(
    ("content", "message"),
    [("8 tokens", r"text.txt has 7 tokens to train on besides the 1 held out.*model.context 8"), ("", "holds no text")],
)
def test_text_shorter_than_a_sequence_is_refused(write, content, message):
    with pytest.raises(InputError, match=message):
        tiny_task(path=write("text.txt", content))


def test_text_is_tokenised_once_however_many_start_together(write, passes):
    path = write("text.txt", prose())
    with ThreadPoolExecutor(4) as pool:
        tasks = list(pool.map(lambda _: tiny_task(path=path), range(4)))
    assert len(passes) == 1
    assert {task.train.fingerprint() for task in tasks} == {tiny_task(path=path).train.fingerprint()}


def test_a_changed_source_replaces_its_cache(write, cache):
    path = write("text.txt", "a" * 100)
    before, old = path.stat(), tiny_task(path=path)
    write("text.txt", "b" * 100)
    while (now := path.stat()).st_ctime_ns == before.st_ctime_ns or now.st_mtime_ns != before.st_mtime_ns:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # again, until the file system's clock has ticked
    new = tiny_task(path=path)
    assert (set(counted(old.train)), set(counted(new.train))) == ({ord("a")}, {ord("b")})
    assert new.train.fingerprint() != old.train.fingerprint()
    assert len(list(cache.rglob("tokens"))) == 1


def test_a_file_that_is_only_touched_is_not_tokenised_again(write, passes):
    path = write("text.txt", prose())
    tiny_task(path=path)
    os.utime(path, (0, 0))
    tiny_task(path=path)
    assert len(passes) == 1


def test_a_failed_preparation_leaves_nothing_behind(write, cache):
    with pytest.raises(InputError, match="not UTF-8"):
        tiny_task(path=write("text.txt", b"a " * 600_000 + b"\xff"))
    assert not list(cache.rglob("tokens"))


def test_a_damaged_cache_is_named(write, cache):
    path = write("text.txt", prose())
    tiny_task(path=path)
    os.truncate(next(cache.rglob("tokens")), 10)
    with pytest.raises(InputError, match=r"the cache .* is damaged .* delete it"):
        tiny_task(path=path)


def test_data_is_known_by_its_content(write, tmp_path):
    path = write("here/text.txt", prose())
    fingerprint = tiny_task(path=path.parent).train.fingerprint()
    assert tiny_task(path=shutil.move(path.parent, tmp_path / "there")).train.fingerprint() == fingerprint
    windows = write("other.txt", prose().replace("\n", "\r\n").encode("utf-8-sig"))
    assert tiny_task(path=windows).train.fingerprint() == fingerprint


def test_workers_get_the_cache_by_name(write):
    train = tiny_task(path=write("text.txt", prose(1000))).train
    assert len(pickle.dumps(train)) < 1000
    assert counted(pickle.loads(pickle.dumps(train))) == counted(train)


def test_generated_tokens_fill_the_vocabulary():
    task = tiny_task(generated=20_000, vocab_size=300)
    assert set(counted(task.train)) == set(range(300))
    assert len(counted(task.val)) == 1000
    assert len(task.model.head.weight) == 300


def test_the_default_text_does_not_repeat_its_held_out_paragraphs():
    task = tiny_task()
    train, val = (bytes(counted(part)) for part in (task.train, task.val))
    paragraphs = [paragraph for paragraph in val.split(b"\n\n") if len(paragraph) > 200]
    assert b"assert" in train
    assert sum(paragraph in train for paragraph in paragraphs) < len(paragraphs) / 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"width": 24, "heads": 8}}, "try model.heads 6"),
        ({"lead_in": 8}, "no position of model.context 8"),
        ({"vocab_size": 1000}, "data.tokenizer to bpe"),
        ({"generated": 1000, "path": "text.txt"}, "leave out path"),
        ({"tokeniser": "bpe"}, "tokeniser"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        tiny_task(**settings)
