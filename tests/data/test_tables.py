"""Label tables as people save them."""

import zipfile

import openpyxl
import pytest

from sslkd.data import tables
from sslkd.data.label_table import read_groups
from sslkd.errors import UserError

CLEAN = "image,label\n007,NA\n008,1\n009,NA\n010,\n"
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Images, graded in May\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "no last line end": "image,label\n007,NA\n008,1\n009,NA",
    "order": "label,image\n,010\nNA,009\n1,008\nNA,007\n",
    "case and spaces": ' Image ID ; CLASS\n007 ; "NA" \n008;1\n009; NA\n',
    "extensions": "file,dx\n007.png,NA\n008.PNG,1\n009.jpg,NA\n",
    "lost zeros": "id,label\n7,NA\n8.0,1\n9,NA\n",
    "floats": CLEAN.replace(",1", ",1.0"),
    "exponents": CLEAN.replace(",1", ",1.00E+00"),
    "full width": CLEAN.replace("009,NA", "００９,ＮＡ") + "007,NA\n",
    "a full stop": CLEAN.replace("009,NA", "009,NA."),
    "repeats": CLEAN + "008,1.0\n",
    "the word unlabeled": CLEAN.replace("010,", "010,Unlabeled"),
    "one-hot": ",image,age,NA,1,UNK\n0,007,50,1.0,0.0,0\n1,008,1,0E-01,1e+00,0\n2,009,7,TRUE,,0\n",
}
REFUSED = {
    "conflicting rows for 007": CLEAN + "007,1\n",
    "'007' and '7.png' both name": CLEAN + "7.png,1\n",
    r"Cannot find 2 .*011, 012.*data\.ignore_missing": CLEAN + "012,1\n011,1\n",
    "row 3 .* data.multi_label": CLEAN.replace(",1", ",1|NA"),
    "row 2 .* data.multi_label": "image,a,b\n007,1,1\n008,0,1\n",
    "row 4 has '2' in 'b'": "image,a,b\n007,1,0\n008,0,1\n009,0,2\n",
    "row 3 has '#N/A'": CLEAN.replace(",1", ",#N/A"),
    "row 3 has more cells": CLEAN.replace(",1", ",1,5"),
    "'image' is empty in row 3": CLEAN.replace("008", ""),
    "quote is never closed": 'image,label,note\n007,a,\n008,b,"big\n009,a,\n',
    "more than one column": "image,label,Label\n007,a,b\n",
    r"data\.label_column.*species": CLEAN.replace("label", "species"),
    r"data\.id_column.*scan": CLEAN.replace("image", "scan"),
    "two classes": "image,label\n007,a\n",
    "labels no image: found no labels in 'label'": "image,label\n007,\n",
    "Found: nothing": "",
}


@pytest.fixture(autouse=True)
def scans(save_images):
    save_images(*(f"scans/{number:03d}.png" for number in range(7, 11)))


def labels_by_pixels(dataset):
    return dict(
        zip(dataset.store.digests, zip(dataset.labels, dataset.splits, strict=True), strict=True)
    )


@pytest.fixture
def clean(tmp_path, load):
    (tmp_path / "clean.txt").write_text(CLEAN)
    dataset = load("clean.txt")
    assert list(dataset.ids) == ["007", "008", "009", "010"]
    assert list(dataset.labels) == ["NA", "1", "NA", ""]
    return labels_by_pixels(dataset)


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_variant_gives_the_clean_result(tmp_path, load, clean, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert labels_by_pixels(load()) == clean


def test_a_workbook_with_a_cover_sheet(tmp_path, load, clean):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Our study"])
    sheet = workbook.create_sheet()
    for row in [["Grades"], [], ["Image", "Label"], [7, "NA"], ["008", 1.0], [9, "NA"], [10]]:
        sheet.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert labels_by_pixels(load()) == clean


@pytest.mark.parametrize(("message", "text"), REFUSED.items())
def test_a_bad_table_is_refused_with_the_cause(tmp_path, load, message, text):
    (tmp_path / "labels.csv").write_text(text)
    for path in ("", "labels.csv"):
        with pytest.raises(UserError, match=message):
            load(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "message"), [("a.csv", "Save it as 'CSV UTF-8'"), ("a.xlsx", "Cannot read")]
)
def test_other_bytes_are_refused(tmp_path, load, encoding, name, message):
    (tmp_path / name).write_bytes(CLEAN.replace("NA", "bénin").encode(encoding))
    for path in ("", name):
        with pytest.raises(UserError, match=message):
            load(path)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_CELLS"])
def test_a_huge_table_is_refused(tmp_path, load, monkeypatch, limit):
    monkeypatch.setattr(tables, limit, 3)
    (tmp_path / "labels.csv").write_text(CLEAN)
    with pytest.raises(UserError, match="that a table may have"):
        load("labels.csv")


def test_a_workbook_that_unpacks_to_a_huge_table_is_refused(tmp_path, load, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("xl/sharedStrings.xml", " " * 1_000_000)
    with pytest.raises(UserError, match="10,000 unpacked bytes"):
        load("a.xlsx")


def test_columns_can_be_named(tmp_path, load):
    (tmp_path / "a.csv").write_text("scan,label,x,y,male,farm\n007,a,1,0,1,P\n008,a,0,1,1,Q\n")
    dataset = load(id_column="Scan", label_column="x, y", group_column="farm")
    assert list(dataset.labels[:2]) == ["x", "y"] and list(dataset.groups[:2]) == ["P", "Q"]


def test_doubtful_classes_and_empty_groups_are_pointed_out(tmp_path, load):
    (tmp_path / "a.csv").write_text("image,label,patient\n007,0,\n008,1,\n009,NaN,\n")
    notes = " ".join(load().notes)
    assert "Taken for classes: NaN." in notes and "no groups: 'patient' is empty" in notes


def test_the_label_column_is_never_taken_for_groups(tmp_path, load):
    (tmp_path / "a.csv").write_text("image,group\n007,treated\n008,control\n")
    dataset = load(label_column="group")
    assert dataset.classes == ("control", "treated") and not any(dataset.groups)


def test_a_column_of_splits_is_obeyed(tmp_path, load):
    (tmp_path / "a.csv").write_text("image,label,split\n007,a,Train\n008,b,\n009,a,val\n010,b,test")
    assert list(load().splits) == ["labeled", "labeled", "validation", "test"]


def test_namesakes_need_a_path_or_a_folder(tmp_path, load, save_images):
    save_images("masks/007.png")
    (tmp_path / "labels.csv").write_text(CLEAN)
    with pytest.raises(UserError, match=r"masks/007\.png, scans/007\.png"):
        load()
    assert len(load(images=tmp_path / "scans").ids) == 4


def test_ids_may_be_paths_from_anywhere(tmp_path, load):
    (tmp_path / "tables").mkdir()
    text = f"path,label\n../scans/007.png,a\n{tmp_path}/scans/008.png,b\n"
    (tmp_path / "tables/a.csv").write_text(text)
    assert load("tables/a.csv").classes == ("a", "b")
    (tmp_path / "tables/a.csv").write_text("path,label\n./scans/007.png,a\nscans\\008,b\n")
    assert list(load("tables/a.csv", images=tmp_path / "scans").labels) == ["a", "", "", "b"]


def test_rows_that_any_group_column_links_are_one_group(tmp_path):
    lines = ["image,label,group,patient_id,lesion", "a,x,arm,P2,1", "b,x,arm,P1,1"]
    lines += ["c,x,arm,P3,L7", "d,x,arm,,l7", "e,x,arm,p3,L8", "f,x,arm,,"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    a, b, c, d, e, f = read_groups(tables.read_table(tmp_path / "t.csv"), "")[0]
    assert c == d == e and len({a, b, c}) == 3 and f == ""
