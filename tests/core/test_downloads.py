import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from msgspec.structs import replace

import detbench
from detbench.core import transfer
from detbench.data import built_in
from helpers.scenes import paint_dataset

CONTENT = bytes(range(256)) * 2000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(SimpleHTTPRequestHandler):
    """flaky.bin is busy at first, and then drops each connection. Only it can be resumed."""

    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path != "/flaky.bin":
            return super().do_GET()
        if len(self.server.asked) == 1:
            return self.send_error(503)
        version = 1 if len(self.server.asked) < self.server.changes_at else 2
        resumes = self.headers["If-Range"] == f'"{version}"'
        start = int(self.headers["Range"].strip("bytes=-")) if resumes else 0
        self.send_response(206 if resumes else 200)
        self.send_header("ETag", f'"{version}"')
        self.send_header("Content-Length", len(CONTENT) - start)
        self.end_headers()
        self.wfile.write((CONTENT if version == 2 else CONTENT[::-1])[start:][:80_000])

    def copyfile(self, source, output):
        output.write(source.read(1000 if "cut" in self.path else -1))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serves ./served on loopback, with an empty cache."""
    monkeypatch.delenv("DETBENCH_OFFLINE")
    monkeypatch.setenv("DETBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transfer, "FIRST_WAIT_S", 0)
    Path("served").mkdir()
    for name in ("whole.bin", "cut.bin"):
        Path("served", name).write_bytes(CONTENT)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")
    ) as server:
        server.asked, server.address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_announced_shared_and_then_kept(host, capsys):
    download = detbench.Download(f"{host.address}/whole.bin", SHA256[:8])
    with ThreadPoolExecutor(4) as pool:
        assert {path.read_bytes() for path in pool.map(lambda _: download.fetch(), range(4))} == {
            CONTENT
        }
    assert "MB)" in capsys.readouterr().err
    host.asked.clear()
    download.fetch()
    assert host.asked == []


def test_files_of_one_name_are_kept_apart(host):
    for owner in "ab":
        Path("served", owner).mkdir()
        Path("served", owner, "best.pt").write_text(owner)
    paths = [detbench.Download(f"{host.address}/{owner}/best.pt").fetch() for owner in "ab"]
    assert [(path.name, path.read_text()) for path in paths] == [("best.pt", "a"), ("best.pt", "b")]
    Path("served/a/best.pt").write_bytes(CONTENT)  # a new release at the same address
    assert detbench.Download(f"{host.address}/a/best.pt", SHA256).fetch().read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("held", "sha256", "requests"),
    [(CONTENT, SHA256, 0), (b"other", SHA256, 1), (b"other", "", 1)],
    ids=["verified", "wrong checksum", "no checksum"],
)
def test_a_file_cached_by_name_is_used_only_if_it_is_verified(host, held, sha256, requests):
    Path("cache/weights").mkdir(parents=True)
    Path("cache/weights/whole.bin").write_bytes(held)
    assert detbench.Download(f"{host.address}/whole.bin", sha256).fetch().read_bytes() == CONTENT
    assert len(host.asked) == requests


@pytest.mark.parametrize("has_older_copy", [False, True])
def test_a_file_is_placed_by_hand_where_the_error_says(host, monkeypatch, has_older_copy):
    monkeypatch.setenv("DETBENCH_OFFLINE", "1")
    if has_older_copy:
        shutil.copytree("served", "cache/weights")
    download = detbench.Download(f"{host.address}/whole.bin")
    with pytest.raises(detbench.Unavailable, match="move it" if has_older_copy else "Put") as error:
        download.fetch()
    place = Path(str(error.value).split()[-1])
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_bytes(CONTENT)
    assert download.fetch() == place


@pytest.mark.parametrize(
    ("name", "sha256", "cause"),
    [("cut.bin", "", "cut short"), ("whole.bin", "00", "checksum"), ("none.bin", "", "404")],
)
def test_a_broken_download_is_never_taken_for_a_whole_one(host, name, sha256, cause):
    with pytest.raises(detbench.Unavailable, match=cause):
        detbench.Download(f"{host.address}/{name}", sha256).fetch()
    assert [path for path in Path("cache").rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("changes_at", [0, 4])
def test_a_flaky_host_gives_the_whole_of_one_version(host, changes_at):
    host.changes_at = changes_at
    assert detbench.Download(f"{host.address}/flaky.bin").fetch().read_bytes() == CONTENT
    assert len(host.asked) > transfer.TRIES


def test_tls_and_proxies_are_blamed_by_name(host, monkeypatch):
    secure = detbench.Download(f"https://127.0.0.1:{host.server_port}/whole.bin")
    with pytest.raises(detbench.Unavailable, match="TLS failed"):
        secure.fetch()
    monkeypatch.setenv("https_proxy", host.address)  # which knows no CONNECT
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(detbench.Unavailable, match="the proxy failed"):
        secure.fetch()


def test_offline_contacts_no_host(host, monkeypatch):
    monkeypatch.setenv("DETBENCH_OFFLINE", "1")
    with pytest.raises(detbench.Unavailable, match="DETBENCH_OFFLINE"):
        detbench.Download(f"{host.address}/whole.bin").fetch()
    assert host.asked == []


def test_coco_comes_image_by_image_or_as_its_archive(host, monkeypatch):
    paint_dataset(Path("served/val2017"), 8)
    Path("packed/annotations").mkdir(parents=True)
    shutil.move("served/val2017/labels.json", "packed/annotations/instances_val2017.json")
    for constant, archive, *content in (
        (
            "COCO_LABELS_SHA256",
            "served/annotations/annotations_trainval2017",
            "packed",
            "annotations",
        ),
        ("COCO_IMAGES_SHA256", "served/zips/val2017", "served", "val2017"),
    ):
        made = Path(shutil.make_archive(archive, "zip", *content))
        monkeypatch.setattr(built_in, constant, hashlib.sha256(made.read_bytes()).hexdigest())
    monkeypatch.setattr(built_in, "COCO_HOST", host.address)
    monkeypatch.setattr(built_in, "MAX_SINGLE_IMAGE_DOWNLOADS", 3)
    assert len(detbench.load_dataset("coco-val2017", limit=2)) == 2
    dataset = detbench.load_dataset("coco-val2017")
    assert [Path(path).suffix for path in host.asked] == [".zip", ".png", ".png", ".zip"]
    assert all(dataset.path_of(image).is_file() for image in range(8))


def test_published_weights_load_from_their_host(host, monkeypatch):
    import torch
    from torchvision.models.detection._utils import overwrite_eps

    from detbench_plugins.detectors.catalogue import catalogue
    from helpers import vendors

    vendor = vendors.torchvision_model("retinanet_resnet50_fpn", frozen=True)
    for module in vendor.modules():  # small variances, as in real weights, make eps matter
        if hasattr(module, "running_var"):
            module.running_var *= 1e-4
            module.weight *= 1e-2
    torch.save(vendor.state_dict(), "made.pth")
    digest = hashlib.sha256(Path("made.pth").read_bytes()).hexdigest()[:8]
    shutil.copy("made.pth", f"served/retinanet_resnet50_fpn_coco-{digest}.pth")

    def serve(name, **changes):
        moved = replace(catalogue()[name], host=host.address, **changes)
        monkeypatch.setitem(catalogue(), name, moved)

    serve("retinanet-r50", weights=f"retinanet_resnet50_fpn_coco-{digest}.pth")
    local, published = (
        detbench.load_detector("retinanet-r50", w, size=vendors.SIZE) for w in ("made.pth", None)
    )
    vendors.assert_matches(local, vendors.torchvision_predict(vendor))
    overwrite_eps(vendor, 0.0)
    vendors.assert_matches(published, vendors.torchvision_predict(vendor))
    assert published.parameters == 34_014_999

    vendors.save_ultralytics("yolov8n", "served/yolov8n.pt")
    vendors.save_libreyolo("yolox-s", "served/LibreYOLOXs.pt")
    serve("yolov8n")
    serve("yolox-s", weights="LibreYOLOXs.pt")
    for name in "yolov8n", "yolox-s":
        assert detbench.load_detector(name).class_names == vendors.NAMES
