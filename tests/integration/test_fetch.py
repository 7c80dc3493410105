"""`tta-bench fetch` against a server on loopback, with small archives in the published layouts."""

import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import tta_methods
from tests.helpers.commands import load_runs, simulate_full_disk
from tta_methods.cli import main
from tta_methods.data.dataset import DATASETS
from tta_methods.data.datasets import imagenet_c
from tta_methods.data.download import archives
from tta_methods.data.download.http import Download

LISTED = imagenet_c.load_robustbench_image_names()[:3]
UNLISTED = "n01440764/ILSVRC2012_val_00000001.JPEG"
CIFAR, WEATHER = "CIFAR-10-C.tar", "weather.tar"


def create_tar(files, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class ArchiveHandler(BaseHTTPRequestHandler):
    """Each request takes the next of `server.faults`: a status, a Retry-After value or a fraction to send."""

    def do_GET(self):
        server, name = self.server, urlsplit(self.path).path.rpartition("/")[2]
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.requests.append((name, start))
        server.agent = self.headers["User-Agent"]
        fault, content = server.faults.pop(0) if server.faults else 1.0, server.files[name]
        if isinstance(fault, str):
            self.send_response(429)
            self.send_header("Retry-After", fault)
            return self.end_headers()
        if isinstance(fault, int) or start >= len(content):
            return self.send_error(fault if isinstance(fault, int) else 416)
        start *= server.supports_ranges
        self.send_response(206 if server.supports_ranges else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start : int(fault * len(content))])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(data_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(Download._read_chunk.retry, "sleep", lambda _: None)
    monkeypatch.setattr(imagenet_c, "load_robustbench_image_names", lambda: LISTED)
    monkeypatch.setattr(imagenet_c, "NUM_IMAGES", 4)
    server = ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler)
    server.files, server.requests, server.faults, server.supports_ranges = {}, [], [], True

    def publish(name, content):
        server.files[name], md5 = content, hashlib.md5(content).hexdigest()
        for dataset in DATASETS.list_classes():
            updated = [replace(a, checksum=md5) if a.name == name else a for a in dataset.archives]
            monkeypatch.setattr(dataset, "archives", updated)

    tree = data_dir / "ImageNet-C"
    weather = {
        f"{corruption}/{severity}/{name}": (tree / f"{corruption}/{severity}/{source}").read_bytes()
        for corruption in ("snow", "fog")
        for severity in range(1, 6)
        for name, source in zip([*LISTED, UNLISTED], [*LISTED, LISTED[0]], strict=True)
    }
    publish(WEATHER, create_tar(weather, "w:gz"))
    publish(
        CIFAR,
        create_tar(
            {f"CIFAR-10-C/{p.name}": p.read_bytes() for p in (data_dir / "CIFAR-10-C").iterdir()}, "w"
        ),
    )
    server.publish = publish
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def run_fetch(server, name, *arguments):
    options, keys = (
        [w for w in arguments if w.startswith("--")],
        [w for w in arguments if not w.startswith("--")],
    )
    mirror = f"http://127.0.0.1:{server.server_port}"
    dataset = "cifar10_c" if name == CIFAR else "imagenet_c"
    return main(
        ["fetch", "--cfg", f"{dataset}/midea", "--mirror", mirror, *options, "CORRUPTION.TYPE", "fog", *keys]
    )


def run_fetch_for_config(server, name, *arguments):
    return main(
        [
            "fetch",
            "--cfg",
            name,
            "--mirror",
            f"http://127.0.0.1:{server.server_port}",
            "DATA_DIR",
            "data",
            *arguments,
        ]
    )


def list_stored_files():
    files = (path for path in Path("data").rglob("*") if path.is_file() and path.suffix != ".lock")
    return sorted(path.relative_to("data").as_posix() for path in files)


def test_fetch_imagenet_c_extracts_only_the_requested_images(server, bench, capsys):
    assert run_fetch(server, WEATHER) == 0
    assert "Downloading 12.8 GB" in capsys.readouterr().err
    assert list_stored_files() == sorted(f"ImageNet-C/fog/5/{name}" for name in LISTED)
    assert run_fetch(server, WEATHER) == 0 and server.requests == [(WEATHER, 0)]
    assert bench("imagenet_c/source", "DATA_DIR", "data", "CORRUPTION.TYPE", "fog") == 0

    assert run_fetch(server, WEATHER, "SETTING", "gradual", "CORRUPTION.SUBSET", "all") == 0
    assert len(list_stored_files()) == 5 * 4


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("name", [CIFAR, WEATHER])
def test_fetch_retries_dropped_connections_and_server_errors(name, supports_ranges, server, data_dir):
    server.faults, server.supports_ranges = [503, 0.2, 429, 0.5, 0.5, 0.9], supports_ranges
    assert run_fetch(server, name) == 0
    assert server.requests[-1] == (name, int(0.9 * len(server.files[name])))
    assert list_stored_files() and all(
        (Path("data") / f).read_bytes() == (data_dir / f).read_bytes() for f in list_stored_files()
    )


@pytest.mark.parametrize(("name", "options"), [(CIFAR, []), (WEATHER, ["--keep-archives"]), (WEATHER, [])])
def test_fetch_reports_and_resumes_an_interrupted_download(name, options, server, capsys):
    server.faults, on_disk = [0.6] * 20, name == CIFAR or bool(options)
    assert run_fetch(server, name, *options) == 1
    assert f"{name}?download=1 failed at byte" in capsys.readouterr().err
    assert [Path(file).name for file in list_stored_files()] == [f"{name}.part"] * on_disk
    server.faults = []
    assert run_fetch(server, name, *options) == 0
    assert server.requests[-1] == (name, on_disk * int(0.6 * len(server.files[name])))
    assert [Path(file).name for file in list_stored_files() if ".tar" in file] == [name] * bool(options)


@pytest.mark.parametrize("name", [CIFAR, WEATHER])
@pytest.mark.parametrize("damage", ["a web page", "one byte", "the end"])
def test_fetch_rejects_a_damaged_download(name, damage, server, capsys):
    content = server.files[name]
    server.files[name] = {
        "a web page": b"<html>Too many requests</html>",
        "one byte": content[:2000] + bytes([content[2000] ^ 1]) + content[2001:],
        "the end": content[: len(content) // 2],
    }[damage]
    assert run_fetch(server, name) == 1
    assert name in capsys.readouterr().err and list_stored_files() == []


def test_fetch_does_not_retry_a_404(server, capsys):
    server.faults = [404]
    assert run_fetch(server, CIFAR) == 1
    assert "404" in capsys.readouterr().err and len(server.requests) == 1


def test_fetch_extracts_a_local_archive_without_deleting_it(server, capsys):
    Path("weather (1).tar").write_bytes(server.files[WEATHER][:-10])
    assert run_fetch(server, WEATHER, "--archive=weather (1).tar") == 1
    assert "weather (1).tar" in capsys.readouterr().err and list_stored_files() == []
    Path("weather (1).tar").write_bytes(server.files[WEATHER])
    assert run_fetch(server, WEATHER, "--archive=weather (1).tar", "CORRUPTION.TYPE", "fog,contrast") == 1
    assert "still lacks images from digital.tar" in capsys.readouterr().err
    Path("data", CIFAR).write_bytes(server.files[CIFAR])
    assert run_fetch(server, CIFAR) == 0
    assert server.requests == [] and Path("weather (1).tar").exists() and CIFAR in list_stored_files()


def test_fetch_replaces_a_truncated_npy_file(server, bench, capsys):
    assert run_fetch(server, CIFAR) == 0
    path, keys = Path("data/CIFAR-10-C/fog.npy"), ("DATA_DIR", "data", "CORRUPTION.TYPE", "fog")
    path.write_bytes(path.read_bytes()[:5000])
    assert bench("cifar10_c/source", *keys) == 1
    assert f"{path} is damaged or truncated. `tta-bench fetch" in capsys.readouterr().err
    assert run_fetch(server, CIFAR) == 0 and bench("cifar10_c/source", *keys) == 0


@pytest.mark.parametrize(
    "member", ["../fog.npy", "CIFAR-10-C/../../../fog.npy", "..\\fog.npy", "{tmp}/fog.npy"]
)
def test_fetch_rejects_members_outside_the_directory(member, server, tmp_path, capsys):
    server.publish(CIFAR, create_tar({member.format(tmp=tmp_path): b"x"}, "w"))
    assert run_fetch(server, CIFAR) == 1
    assert "outside its directory" in capsys.readouterr().err and not list(tmp_path.rglob("fog.npy"))


def test_fetch_does_not_create_symlinks(server, tmp_path):
    server.publish(CIFAR, create_tar({"CIFAR-10-C/fog.npy": str(tmp_path / "elsewhere")}, "w"))
    assert run_fetch(server, CIFAR) == 1
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("limit", ["MAX_MEMBER_BYTES", "MAX_ARCHIVE_BYTES"])
def test_fetch_enforces_size_limits(limit, server, monkeypatch, capsys):
    server.publish(WEATHER, create_tar({f"fog/5/{LISTED[0]}": bytes(10**6)}, "w:gz"))
    monkeypatch.setattr(archives, limit, 10**5)
    assert run_fetch(server, WEATHER) == 1
    assert "size limit" in capsys.readouterr().err and list_stored_files() == []


def test_fetch_reports_a_full_disk_and_resumes(server, capsys):
    with simulate_full_disk(100_000):
        assert run_fetch(server, CIFAR) == 1
    assert f"Cannot write {Path('data/CIFAR-10-C', CIFAR)}.part" in capsys.readouterr().err
    assert run_fetch(server, CIFAR) == 0 and server.requests[-1] == (CIFAR, 100_000)


def test_fetch_sends_a_user_agent_and_honors_retry_after(server, monkeypatch):
    monkeypatch.setattr(Download._read_chunk.retry, "sleep", (delays := []).append)
    server.faults += ["120", "soon"]
    assert run_fetch(server, "cifar10_c/source") == 0
    assert delays == [120, 2] and server.agent == f"tta_methods/{tta_methods.__version__}"


def test_fetch_verifies_imagenet_v2_by_sha256(server, bench, checkpoints, data_dir, monkeypatch):
    image = (data_dir / "ImageNet-C/fog/5" / LISTED[0]).read_bytes()
    content = create_tar({f"imagenetv2-matched-frequency-format-val/{n}/a.jpeg": image for n in (7, 10)}, "w")
    (archive,) = (dataset := DATASETS["imagenet_v2"]).archives
    server.files[archive.name] = content
    monkeypatch.setattr(dataset, "num_images", 2)
    assert run_fetch_for_config(server, "imagenet_v2/source") == 1
    monkeypatch.setattr(dataset, "archives", [replace(archive, checksum=hashlib.sha256(content).hexdigest())])
    assert run_fetch_for_config(server, "imagenet_v2/source") == 0
    keys = ("DATA_DIR", "data", "MODEL.CKPT_PATH", checkpoints["imagenet_c"])
    assert bench("imagenet_v2/source", *keys) == 0 and sorted(load_runs()[0][2]["labels"]) == [7, 10]


def test_fetch_domainnet_extracts_only_the_126_classes(server):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("sketch/bird/a.jpg", "sketch/airplane/b.jpg"):
            archive.writestr(name, "pixels")
    (
        server.publish("sketch.zip", buffer.getvalue()),
        server.publish("sketch_list.txt", b"sketch/bird/a.jpg 11"),
    )
    assert [
        run_fetch_for_config(server, "domainnet126/source", "CORRUPTION.TYPE", "sketch") for _ in range(2)
    ] == [
        0,
        0,
    ]
    extracted = [path.name for path in Path("data/DomainNet-126").rglob("[a-z]*.*")]
    assert (
        sorted(extracted) == ["a.jpg", "sketch_list.txt"] and len({name for name, _ in server.requests}) == 2
    )


def test_fetch_downloads_imagenet_sketch_from_hugging_face(server, monkeypatch):
    dataset, names = DATASETS["imagenet_k"], ["n01440764/sketch_0.JPEG", "n01443537/sketch_0.JPEG"]
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(f"sketch/{name}", "pixels")
    server.publish("ImageNet-Sketch.zip", buffer.getvalue())
    monkeypatch.setattr(dataset, "num_images", len(names))
    assert run_fetch_for_config(server, "imagenet_k/source") == 0
    assert [Path("data/ImageNet-Sketch/sketch", name).read_text() for name in names] == ["pixels"] * 2
    assert dataset.archives[0].get_url() == (
        "https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip"
    )
