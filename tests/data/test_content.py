import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from regrow.base.errors import InputError
from regrow.data import content
from regrow.data.content import file_digests


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.fixture
def files(tmp_path):
    made = [tmp_path / name for name in ("a", "b", os.fsdecode(b"c\xff"))]
    for number, file in enumerate(made):
        file.write_bytes(b"content" * number)
    return made


@pytest.fixture
def reads(monkeypatch):
    read, seen = content._read, []
    monkeypatch.setattr(content, "_read", lambda file: seen.append(file) or read(file))
    return seen


def test_a_digest_is_the_files_sha256_in_the_order_given(files):
    given = [*reversed(files), files[1]]
    assert file_digests(given) == file_digests(map(str, given)) == list(map(sha256, given))
    assert file_digests([]) == []


def test_only_a_changed_file_is_read_again_even_with_its_size_and_time_restored(files, reads):
    file_digests(files[:2]), file_digests(files[2:])
    reads.clear()
    before = files[1].stat()
    files[1].write_bytes(b"CONTENT")
    os.utime(files[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digests(files) == list(map(sha256, files))
    assert reads == [str(files[1])]


def test_a_link_is_known_by_what_it_points_to_now(files, tmp_path):
    for file in files:
        (link := tmp_path / "link").symlink_to(file)
        assert file_digests([link]) == [sha256(file)]
        link.unlink()


def test_a_write_that_a_coarse_clock_does_not_show_is_not_missed(files, monkeypatch):
    def write_within_the_tick(seconds):
        assert seconds >= 2
        files[1].write_bytes(b"CONTENT")

    monkeypatch.setattr(content, "_stamp", lambda file: content._STAMP.pack(7, 1000, 1000, 1))
    monkeypatch.setattr(content.time, "sleep", write_within_the_tick)
    assert file_digests([files[1]]) == file_digests([files[1]]) == [hashlib.sha256(b"CONTENT").hexdigest()]


def test_several_callers_read_each_file_once_between_them(files, reads):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(file_digests, [files] * 4)) == [list(map(sha256, files))] * 4
    assert len(reads) == len(files)


def test_a_damaged_table_is_made_again(files, cache):
    file_digests(files)
    for table in (cache / "digests").iterdir():
        table.write_bytes(table.read_bytes()[:-1])
    assert file_digests(files) == list(map(sha256, files))


def test_a_missing_file_and_a_pipe_are_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe is not a plain file"):
        file_digests([tmp_path / "pipe"])
    with pytest.raises(InputError, match=r"cannot read .*gone: No such file"):
        file_digests([tmp_path / "gone"])
