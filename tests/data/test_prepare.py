"""`prepare` on a release of twelve images, served from this process or found on disk."""

import dataclasses
import http.server
import shutil
import sys
import threading
import zipfile
from types import SimpleNamespace

import filelock
import pytest

from sslkd.data import tfds
from sslkd.data.csv_files import read_csv, write_csv
from sslkd.data.prepare import prepare
from sslkd.data.releases import RELEASES, file_name
from sslkd.errors import UserError

pytest.importorskip("array_record")

IDS = [f"ISIC_00000{number:02d}" for number in range(12)]
LABELS = ["MEL", "NV"] * 6
LESIONS = [f"HAM_{number // 2}" for number in range(12)]
SPLITS = ["train"] * 6 + ["validation"] * 2 + ["test"] * 4
IMAGES, TRUTH, GROUPINGS = (
    f"ISIC2018_Task3_Training_{part}" for part in ("Input", "GroundTruth", "LesionGroupings.csv")
)


@pytest.fixture
def extracted(tmp_path, save_images):
    save_images(*(f"extracted/{IMAGES}/{image}.jpg" for image in IDS))
    folder = tmp_path / "extracted"
    (folder / TRUTH).mkdir()
    (folder / IMAGES / "ATTRIBUTION.txt").write_text("Ours")
    marks = [(image, 1.0 - n % 2, 0.0 + n % 2) for n, image in enumerate(IDS)]
    write_csv(folder / TRUTH / f"{TRUTH}.csv", ["image", "MEL", "NV"], marks)
    write_csv(folder / GROUPINGS, ["image", "lesion_id"], zip(IDS, LESIONS, strict=True))
    for name, rows in {
        "training": marks[:6],
        "validation": marks[8:10],
        "testing": marks[8:],
    }.items():
        write_csv(folder / f"{name}.csv", ["image", "MEL", "NV"], rows)
    return folder


@pytest.fixture
def zipped(tmp_path, extracted):
    folder = shutil.copytree(extracted, tmp_path / "zipped")
    for name in (IMAGES, TRUTH):
        shutil.make_archive(folder / name, "zip", folder, name)
        shutil.rmtree(folder / name)
    return folder


@pytest.fixture(autouse=True)
def server(zipped, monkeypatch):
    """Serves `zipped`, with `faults` by file name, as the only address of every release."""
    state = SimpleNamespace(requests=[], faults={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(name := file_name(self.path))
            fault, body = state.faults.get(name), (zipped / name).read_bytes()
            self.send_response(404 if fault == "gone" else 200)
            if fault != "cut, with no length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:-3] if fault else body)

    def local(url):
        return f"http://127.0.0.1:{httpd.server_port}/{file_name(url)}"

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        sizes = {"isic2018": {"train": 6, "validation": 2, "test": 4}, "isic2019": {"train": 12}}
        for name, release in list(RELEASES.items()):
            urls = {key: local(getattr(release, key)) for key in ("images", "labels", "lesions")}
            urls["partition"] = tuple(map(local, release.partition))
            monkeypatch.setitem(
                RELEASES, name, dataclasses.replace(release, sizes=sizes[name], **urls)
            )
        yield state
        httpd.shutdown()


@pytest.mark.parametrize("source", [None, "zipped", "extracted"])
def test_the_folder_alone_gives_the_papers_split(tmp_path, server, load, monkeypatch, source):
    monkeypatch.setattr("sslkd.data.tfds_builders._SHARD_IMAGES", 4)
    out = prepare("isic2018", tmp_path / "out", source and tmp_path / source)
    assert len(server.requests) == (0 if source else 6) and "tensorflow" not in sys.modules
    assert [(row["image"], row["split"]) for row in read_csv(out / "splits.csv")] == list(
        zip(IDS, SPLITS, strict=True)
    )
    out.rename(tmp_path / "moved")
    dataset = load("moved")
    assert (list(dataset.ids), list(dataset.labels), list(dataset.groups)) == (IDS, LABELS, LESIONS)
    assert list(dataset.splits) == [split.replace("train", "labeled") for split in SPLITS]
    assert list(dataset.store.digests) == list(load("extracted").store.digests)


def test_given_splits_are_obeyed(tmp_path, load):
    prepare("isic2018", tmp_path / "out")
    splits = ["test", "validation", "labeled", "labeled"]
    write_csv(tmp_path / "mine.csv", ["image", "split"], zip(IDS[6:10], splits, strict=True))
    dataset = load("out", splits=tmp_path / "mine.csv")
    assert (list(dataset.ids), list(dataset.splits)) == (IDS[6:10], splits)


def test_isic2019_is_split_as_its_extracted_files_are(tmp_path, save_images, load):
    ids = [f"{IDS[0]}_downsampled", *IDS[1:]]
    save_images(*(f"2019/ISIC_2019_Training_Input/{image}.jpg" for image in ids))
    marks = [(image, 1 - n % 2, n % 2, 0) for n, image in enumerate(ids)]
    lesions = zip(ids, [""] * 8 + LESIONS[8:], strict=True)
    stem = tmp_path / "2019/ISIC_2019_Training"
    write_csv(f"{stem}_GroundTruth.csv", ["image", "AK", "SCC", "UNK"], marks)
    write_csv(f"{stem}_Metadata.csv", ["image", "lesion_id"], lesions)
    prepare("isic2019", tmp_path / "out", tmp_path / "2019")
    prepared, plain = load("out"), load("2019")
    assert prepared.classes == ("AK", "SCC") and "test" in prepared.splits
    for column in ("ids", "labels", "groups", "splits"):
        assert list(getattr(prepared, column)) == list(getattr(plain, column))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "cut before the end"), ("cut, with no length", "how long"), ("gone", "404")],
)
def test_a_failed_download_is_the_only_one_repeated(tmp_path, server, load, fault, message):
    server.faults[GROUPINGS] = fault
    with pytest.raises(UserError, match=f"{GROUPINGS}: .*{message}"):
        prepare("isic2018", tmp_path / "out")
    with pytest.raises(UserError, match=r"not finished\. Run: sslkd prepare isic2018"):
        load("out")
    server.faults, server.requests = {}, []
    prepare("isic2018", tmp_path / "out")
    assert server.requests == [GROUPINGS, f"{IMAGES}.zip"]
    assert list(load("out").groups) == LESIONS


def test_what_a_kill_leaves_is_replaced(tmp_path, server, load):
    out = prepare("isic2018", tmp_path / "out")
    (out / "isic2018/1.0.0").rename(out / "isic2018/incomplete.ABC123_1.0.0")
    (out / f"downloads/{IMAGES}.zip").rename(out / f"downloads/.partial.{IMAGES}.zip")
    (out / "splits.csv").unlink()
    prepare("isic2018", out)
    assert server.requests[6:] == [f"{IMAGES}.zip"] and (out / "splits.csv").exists()
    assert not [*out.rglob("incomplete.*"), *out.rglob(".partial.*")]
    shutil.rmtree(out / "downloads")
    prepare("isic2018", out)
    assert len(server.requests) == 7 and list(load("out").ids) == IDS


def test_a_full_disk_leaves_a_folder_that_can_be_finished(tmp_path, zipped, load):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write isic2018: .*File too large"):
            prepare("isic2018", tmp_path / "out", zipped)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    prepare("isic2018", tmp_path / "out", zipped)
    assert list(load("out").ids) == IDS


def test_records_are_read_again_only_if_they_changed(tmp_path, extracted, load, monkeypatch):
    out = prepare("isic2018", tmp_path / "out", extracted)
    load("out")
    with monkeypatch.context() as patch:
        patch.delattr(tfds, "_text")
        patch.setattr(tfds, "_read", lambda *_: pytest.fail("An image was read."))
        assert list(load("out").labels) == LABELS
    table = extracted / TRUTH / f"{TRUTH}.csv"
    table.write_text(table.read_text().replace("MEL,NV", "NV,MEL"))
    shutil.rmtree(out / "isic2018")
    prepare("isic2018", out, extracted)
    assert list(load("out").labels) == LABELS[::-1]
    next(out.rglob("*-test.array_record*")).write_bytes(b"")
    with pytest.raises(UserError, match="is damaged"):
        load("out")


def test_every_missing_file_is_named(tmp_path, zipped):
    for name in (f"{IMAGES}.zip", "testing.csv"):
        (zipped / name).unlink()
    with pytest.raises(UserError, match=rf"testing\.csv, from http.*\n  {IMAGES}\.zip, from http"):
        prepare("isic2018", tmp_path / "out", zipped)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"zipped/{IMAGES}.zip", "cut short or damaged"),
        (f"zipped/{TRUTH}.zip", "cut short or damaged"),
        (f"zipped/{GROUPINGS}", f"no row for .*{IDS[-1]}"),
        ("zipped/training.csv", "not as published"),
        (f"extracted/{TRUTH}/{TRUTH}.csv", "not the official table"),
        (f"extracted/{IMAGES}/{IDS[3]}.jpg", f"Cannot read 1 of 12 images:\n.*{IDS[3]}"),
    ],
)
def test_a_cut_file_on_disk_is_refused(tmp_path, name, message):
    path = tmp_path / name
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match=message):
        prepare("isic2018", tmp_path / "out", tmp_path / name.split("/")[0])
    assert not list((tmp_path / "out").rglob("*.array_record*"))


def test_an_archive_must_hold_every_image(tmp_path, extracted):
    with zipfile.ZipFile(extracted / f"{IMAGES}.zip", "w") as archive:
        for image in IDS[1:]:
            archive.write(extracted / IMAGES / f"{image}.jpg", f"{image}.jpg")
    with pytest.raises(UserError, match=f"lacks 1 of the 12 images .*: {IDS[0]}"):
        prepare("isic2018", tmp_path / "out", extracted)


def test_only_its_own_folder_is_written(tmp_path, zipped):
    before = sorted(zipped.rglob("*"))
    (out := tmp_path / "empty").mkdir()
    prepare("isic2018", out, zipped)
    refusals = {
        "did not write": ("isic2018", zipped),
        "holds something": ("isic2018", zipped / GROUPINGS),
        "holds isic2018": ("isic2019", out),
        "Another process": ("isic2018", out),
        "Did you mean 'isic2018'": ("isic218", out),
        "source must be a folder": ("isic2018", out, tmp_path / "nowhere"),
    }
    with filelock.FileLock(out / ".lock"):
        for message, arguments in refusals.items():
            with pytest.raises(UserError, match=message):
                prepare(*arguments)
    assert sorted(zipped.rglob("*")) == before
