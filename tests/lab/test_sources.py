"""Readers and downloaders, on files and a loopback server that the tests make."""

import functools
import gzip
import hashlib
import http.server
import pickle
import struct
import tarfile
import threading

import numpy as np
import pytest
import scipy.io
from torchvision import datasets

from rgpr_lab.data import sources

RANDOM = np.random.RandomState(0)
GREY = RANDOM.randint(256, size=(5, 28, 28), dtype=np.uint8)
COLOUR = RANDOM.randint(256, size=(5, 32, 32, 3), dtype=np.uint8)
LABELS = np.array([3, 1, 4, 1, 5])


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def copyfile(self, source, target):
        content = source.read()
        target.write(content[:5] if content.startswith(b"cut") else content)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_DATA", str(tmp_path / "data"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture(autouse=True)
def served(tmp_path, monkeypatch):
    """Points every download at a local folder."""
    (tmp_path / "served").mkdir()
    handler = functools.partial(Quiet, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(sources, "RAW_FILES", address)
        for kind in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(kind, "mirrors", [address])
        for kind in (datasets.CIFAR10, datasets.CIFAR100, datasets.EMNIST):
            monkeypatch.setattr(kind, "url", f"{address}{kind.__name__}.tar.gz")
        splits = {s: [f"{address}{s}", f"{s}_32x32.mat", None] for s in ("train", "test")}
        monkeypatch.setattr(datasets.SVHN, "split_list", splits)
        yield tmp_path / "served"
        server.shutdown()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


def assert_reads(name, images):
    actual, labels = sources.read_images(name, "test")
    np.testing.assert_array_equal(actual, images.reshape(*images.shape[:3], -1))
    assert (labels.tolist(), labels.dtype) == (LABELS.tolist(), np.int64)


def test_a_table_is_downloaded_checked_and_kept(folder, served, monkeypatch):
    content, path = b"1 2\t3\n4 5 6\n", served / sources._UCI / "energy" / "data" / "data.txt"
    put(path, content)
    with pytest.raises(sources.MissingDataError, match="does not match its checksum"):
        sources.read_table("energy")
    assert not list(folder.rglob("*.*"))
    monkeypatch.setitem(sources.SHA256, "energy.txt", hashlib.sha256(content).hexdigest())
    assert sources.read_table("energy").tolist() == [[1, 2, 3], [4, 5, 6]]
    path.unlink()
    assert sources.read_table("energy").shape == (2, 3)


def test_notmnist_is_downloaded(folder, served, monkeypatch):
    for name, array in {
        "t10k-images-idx3-ubyte.gz": GREY,
        "t10k-labels-idx1-ubyte.gz": LABELS,
    }.items():
        content = gzip.compress(idx(array))
        put(served / sources._NOTMNIST / name, content)
        monkeypatch.setitem(sources.SHA256, f"notmnist-{name}", hashlib.sha256(content).hexdigest())
    assert_reads("notmnist", GREY)


def test_mnist_is_downloaded_through_torchvision(folder, served, monkeypatch):
    for name, _ in datasets.MNIST.resources:
        put(served / name, gzip.compress(idx(GREY if "images" in name else LABELS)))
    monkeypatch.setattr(
        datasets.MNIST, "resources", [(n, None) for n, _ in datasets.MNIST.resources]
    )
    assert_reads("mnist", GREY)


def test_emnist_is_turned_upright_and_counted_from_zero(folder):
    put(folder / "EMNIST/raw/emnist-letters-test-images-idx3-ubyte", idx(GREY.swapaxes(1, 2)))
    put(folder / "EMNIST/raw/emnist-letters-test-labels-idx1-ubyte", idx(LABELS + 1))
    assert_reads("emnist_letters", GREY)


def test_svhn_is_read_from_matlab_files(folder):
    scipy.io.savemat(
        folder / "test_32x32.mat", {"X": COLOUR.transpose(1, 2, 3, 0), "y": LABELS[:, None]}
    )
    assert_reads("svhn", COLOUR)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(("name", "key"), [("cifar10", b"labels"), ("cifar100", b"fine_labels")])
def test_cifar_is_downloaded_and_read_without_unpickling(name, key, folder, served, monkeypatch):
    kind = getattr(datasets, name.upper())
    pixels = COLOUR.transpose(0, 3, 1, 2).reshape(5, -1)
    batch = {b"trap": Trap(), key: LABELS.tolist(), b"coarse_labels": [9] * 5, b"data": pixels}
    put(served / "batch", pickle.dumps(batch, protocol=3))
    with tarfile.open(served / f"{kind.__name__}.tar.gz", "w:gz") as archive:
        archive.add(served / "batch", f"{kind.base_folder}/{kind.test_list[0][0]}")
    monkeypatch.setattr(kind, "tgz_md5", None)
    assert_reads(name, COLOUR)


@pytest.mark.parametrize("name", ["mnist", "cifar10", "svhn", "emnist_letters", "notmnist"])
def test_a_missing_data_set_says_where_to_put_which_files(name, folder):
    with pytest.raises(
        sources.MissingDataError, match=rf"(?s)not in {folder}.*{name}/test.npz.*RGPR_DATA"
    ):
        sources.read_images(name, "test")


def test_npz_files_are_read_and_bad_ones_named(folder):
    (folder / "svhn").mkdir()
    path = folder / "svhn" / "test.npz"
    np.savez(path, images=COLOUR, labels=LABELS)
    assert_reads("svhn", COLOUR)
    for images in (COLOUR / 255, np.array([Trap()])):
        np.savez(path, images=images, labels=LABELS)
        with pytest.raises(ValueError, match="test.npz.*needs images"):
            sources.read_images("svhn", "test")


def test_a_cut_download_names_its_file_and_says_what_to_do(folder, served, monkeypatch):
    put(served / sources._UCI / "energy" / "data" / "data.txt", b"cut off half way")
    with pytest.raises(sources.MissingDataError, match="data.txt did not arrive whole.*Try again"):
        sources.read_table("energy")
    assert not list(folder.rglob("*.*"))
    put(served / "cifar-10-python.tar.gz", b"cut off half way")
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{sources.RAW_FILES}cifar-10-python.tar.gz")
    with pytest.raises(sources.MissingDataError, match="cifar-10-python.tar.gz may be cut short"):
        sources.read_images("cifar10", "test")


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("mnist", "MNIST/raw/t10k-images-idx3-ubyte", idx(GREY)),
        ("cifar10", "cifar-10-batches-py/test_batch", pickle.dumps({b"data": COLOUR}, protocol=3)),
        ("svhn", "svhn/test.npz", b"PK\x03\x04" * 99),
        ("notmnist", "downloads/notmnist-t10k-images-idx3-ubyte.gz", gzip.compress(idx(GREY))),
        ("energy", "uci/energy.csv", b"a,b\n" + b"1,2\n" * 768),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_truncated_file_is_named(name, file, content, folder):
    put(folder / file, content[: len(content) // 8 * 4])
    with pytest.raises((ValueError, OSError), match=f"{file} (is truncated|is cut|has 383)"):
        sources.read_table(name) if name == "energy" else sources.read_images(name, "test")
