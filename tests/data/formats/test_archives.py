import io
import os
import shutil
import tarfile
import tracemalloc
import zipfile

import pytest
from image_files import write_classes

from regrow.base.errors import InputError
from regrow.data.formats import archives
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.sources import load_images


def fingerprints(path):
    return [part.fingerprint() for part in load_images(ImageDataSection(path=path))]


def pack(path, name, content=b"", **fields):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, content)
    else:
        entry = tarfile.TarInfo(name)
        for key, value in {"size": len(content), **fields}.items():
            setattr(entry, key, value)
        with tarfile.open(path, "w:gz") as archive:
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.fixture
def plain(tmp_path):
    write_classes(tmp_path / "plain/pets/train", {"ant": 2, "bée": 2})
    write_classes(tmp_path / "plain/pets/test", {"ant": 1})
    write_classes(tmp_path / "plain/__MACOSX/pets", {"ant": 1})
    return tmp_path / "plain"


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_or_a_folder_with_one_is_the_same_data_as_its_content(plain, tmp_path, monkeypatch, kind):
    archive = shutil.make_archive(tmp_path / "packed/pets", kind, plain)
    assert fingerprints(archive) == fingerprints(plain)
    monkeypatch.delattr(archives, "_unpack")
    assert fingerprints(tmp_path / "packed") == fingerprints(plain)


def test_a_changed_archive_replaces_what_it_held(plain, tmp_path, cache):
    fingerprints(shutil.make_archive(tmp_path / "pets", "zip", plain))
    write_classes(plain / "pets/train", {"cat": 1})
    assert fingerprints(shutil.make_archive(tmp_path / "pets", "zip", plain)) == fingerprints(plain)
    assert len(list(cache.rglob("*.png"))) == 6


def test_an_archive_replaced_by_one_of_the_same_size_and_time_is_unpacked_again(tmp_path):
    for content in (b"old", b"new"):
        with zipfile.ZipFile(archive := tmp_path / "a.zip", "w") as opened:
            opened.writestr("0.png", content)
        os.utime(archive, (1e9, 1e9))
        assert (archives.unpacked(archive) / "0.png").read_bytes() == content


@pytest.mark.parametrize(("kind", "kept"), [("zip", 900), ("tar", 2048), ("tar", 7000), ("gztar", 900), ("gztar", -4)])
def test_an_archive_cut_short_is_refused_and_leaves_nothing(plain, tmp_path, cache, kind, kept):
    archive = tmp_path / shutil.make_archive(tmp_path / "pets", kind, plain)
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"cannot unpack .*{archive.name}"):
        fingerprints(archive)
    assert list(cache.glob("images/*/*")) == []


def test_entries_after_a_tar_files_end_are_not_dropped_in_silence(tmp_path):
    joined = tmp_path / "joined.tgz"
    joined.write_bytes(b"".join(pack(tmp_path / "a.tgz", f"{name}/0.png", b"x").read_bytes() for name in "ab"))
    with pytest.raises(InputError, match=r"joined\.tgz: it has entries after its end"):
        archives.unpacked(joined)


@pytest.mark.parametrize("file", ["a.zip", "a.tar.gz"])
@pytest.mark.parametrize("name", ["../../x.png", "ant/../../x.png", "..\\x.png", "{}/x.png"])
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, cache, file, name):
    with pytest.raises(InputError, match="would land outside"):
        fingerprints(pack(tmp_path / file, name.format(tmp_path), b"x"))
    assert [*tmp_path.rglob("x.png"), *cache.rglob("x.png")] == []


def test_a_link_is_refused(tmp_path):
    with pytest.raises(InputError, match="'ant', which is a link"):
        fingerprints(pack(tmp_path / "a.tgz", "ant", type=tarfile.SYMTYPE, linkname=str(tmp_path)))


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        ("a.zip", {}, "more than 200 times its size"),
        ("a.tgz", {}, "more than 200 times its size"),
        ("a.tgz", {"type": tarfile.GNUTYPE_LONGNAME}, "cannot unpack"),
    ],
)
def test_an_archive_that_expands_too_far_is_refused_in_little_memory(tmp_path, monkeypatch, file, fields, message):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED", 1 << 20)
    archive = pack(tmp_path / file, "ant/0.png", bytes(20 << 20), **fields)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            archives.unpacked(archive)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
