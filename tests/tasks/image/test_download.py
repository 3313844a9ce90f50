import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler
from socketserver import ThreadingTCPServer
from types import SimpleNamespace

import pytest
from idx_files import write_split
from image_files import write_cifar

from regrow.base.errors import InputError
from regrow.tasks.image.config import ImageDataSection
from regrow.tasks.image.download import SOURCES, Source, downloaded
from regrow.tasks.image.sources import load_images


@pytest.fixture
def site(tmp_path, monkeypatch, cache):
    """Stands in for both of MNIST's mirrors, on loopback. Only the second has the files."""
    asked, root = [], tmp_path / "site"
    write_split(root / "second", "train", 7, suffix=".gz")
    write_split(root / "second", "t10k", 5, suffix=".gz")
    files = {name: hashlib.sha256((root / "second" / name).read_bytes()).hexdigest() for name in SOURCES["mnist"].files}

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    # HTTPServer would ask the name server about its own address.
    with ThreadingTCPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        mirrors = tuple(f"http://127.0.0.1:{server.server_address[1]}/{mirror}/" for mirror in ("first", "second"))
        monkeypatch.setitem(SOURCES, "mnist", Source(mirrors, files))
        monkeypatch.setenv("no_proxy", "*")
        yield SimpleNamespace(asked=asked, files=root / "second", cache=cache / "datasets/mnist")
        server.shutdown()


def test_a_data_set_is_fetched_once_from_the_first_mirror_that_has_it(site):
    for _ in range(2):
        assert [len(each.labels) for each in load_images(ImageDataSection(name="mnist"))] == [7, 5]
    assert [path.split("/")[1] for path in site.asked] == ["first", "second"] * 4


def test_nothing_is_fetched_when_a_path_is_given(site):
    load_images(ImageDataSection(name="mnist", path=site.files))
    assert site.asked == []


def test_those_who_start_together_fetch_each_file_once(site):
    with ThreadPoolExecutor(6) as pool:  # the lock belongs to an open file, so threads wait for it as processes do
        assert set(pool.map(downloaded, ["mnist"] * 6)) == {site.cache}
    assert len(site.asked) == len(set(site.asked)) == 8


def test_a_wrong_download_is_not_kept_and_the_next_try_goes_on_from_there(site):
    file = site.files / "train-labels-idx1-ubyte.gz"
    whole = file.read_bytes()
    file.write_bytes(whole[:-3])
    with pytest.raises(InputError, match=r"(?s)cannot download train-labels.*not found.*wrong checksum.*data\.path"):
        downloaded("mnist")
    assert [path.name for path in site.cache.iterdir() if path.suffix != ".lock"] == ["train-images-idx3-ubyte.gz"]
    file.write_bytes(whole)
    assert (downloaded("mnist") / file.name).read_bytes() == whole
    assert site.asked.count("/second/train-images-idx3-ubyte.gz") == 1


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_is_fetched_and_unpacked_when_no_path_is_given(site, tmp_path, monkeypatch, classes):
    name, file = f"cifar{classes}", f"cifar-{classes}-binary.tar.gz"
    _, (pixels, _) = write_cifar(tmp_path / "packed/cifar-batches", classes)
    shutil.make_archive(site.files / file.removesuffix(".tar.gz"), "gztar", tmp_path / "packed")
    assert list(SOURCES[name].files) == [file]
    files = {file: hashlib.sha256((site.files / file).read_bytes()).hexdigest()}
    monkeypatch.setitem(SOURCES, name, Source(SOURCES["mnist"].mirrors, files))
    assert load_images(ImageDataSection(name=name)).val.pixels.tolist() == pixels.tolist()
