import pytest

from sslkd.data.csv_files import read_csv
from sslkd.data.dataset import load_labeled
from sslkd.data.prepare import prepare
from sslkd.errors import UserError

IDS = [f"ISIC_000000{number}" for number in range(4)]
TRUTH = "ISIC2018_Task3_Training_GroundTruth"


@pytest.fixture
def write_table(tmp_path):
    def write(name, header, cells, ids=IDS):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("\n".join([header, *map(",".join, zip(ids, cells, strict=True))]))

    return write


@pytest.fixture
def isic2018(write_table, save_images):
    save_images(*(f"Input/ISIC2018_Task3_Training_Input/{image}.jpg" for image in IDS))
    save_images("ISIC2018_Task3_Test_Input/ISIC_0000009.jpg")
    write_table(f"{TRUTH}/{TRUTH}.csv", "image,MEL,NV", ["1.0,0.0", "0.0,1.0"] * 2)
    write_table("ISIC2018_Task3_Test_GroundTruth.csv", "image,MEL,NV", ["0,1"], ["ISIC_0000009"])


@pytest.mark.parametrize("path", ["", TRUTH, f"{TRUTH}/{TRUTH}.csv"])
def test_isic2018_as_extracted(isic2018, write_table, load, path):
    write_table("ISIC2018_Task3_Training_LesionGroupings.csv", "image,lesion_id", "abac")
    dataset = load(path)
    assert list(dataset.ids) == IDS and "".join(dataset.groups) == "abac"
    assert list(dataset.labels) == ["MEL", "NV"] * 2


def test_no_split_is_drawn_without_lesion_ids(isic2018, write_table, tmp_path, load):
    with pytest.raises(UserError, match=r"ISIC2018_Task3_Training_LesionGroupings\.csv is missing"):
        load()
    write_table("splits.csv", "image,split", ["train", "train", "test", "test"])
    assert list(load(splits=tmp_path / "splits.csv").ids) == IDS
    assert list(load(reader=load_labeled).ids) == IDS
    assert list(load("ISIC2018_Task3_Test_GroundTruth.csv", load_labeled).labels) == ["NV"]


def test_isic2019_with_downsampled_ids(write_table, save_images, load):
    save_images(*(f"ISIC_2019_Training_Input/{image}.jpg" for image in IDS))
    ids = [f"{IDS[0]}_downsampled", *IDS[1:]]
    write_table(
        "ISIC_2019_Training_GroundTruth.csv", "image,AK,NV,UNK", ["1,0,0", "0,1,0"] * 2, ids
    )
    write_table("ISIC_2019_Training_Metadata.csv", "image,lesion_id", ["a", "", "a", ""])
    dataset = load()
    assert list(dataset.ids) == ids and dataset.classes == ("AK", "NV")
    assert list(dataset.groups) == ["a", "", "a", ""]


@pytest.mark.parametrize("table", ["HAM10000_metadata.csv", "HAM10000_metadata"])
def test_ham10000_with_kaggles_extras(write_table, save_images, load, table):
    save_images(*(f"{copy}/{image}.jpg" for image in IDS for copy in ("part_1", "again/part_1")))
    write_table(table, "image_id,lesion_id,dx", ["a,mel", "b,nv"] * 2)
    write_table("hmnist_8_8_L.csv", "pixel0000,label", "0101")
    dataset = load()
    assert list(dataset.ids) == IDS and dataset.classes == ("mel", "nv")


def test_real_isic2019(load, real_data):
    dataset = load(real_data / "isic2019", ignore_missing=True)
    assert dataset.classes == ("AK", "BCC", "BKL", "DF", "MEL", "NV", "SCC", "VASC")
    assert len(dataset.ids) == 41 and any(dataset.groups)


def test_the_real_published_files_give_the_papers_split(tmp_path, real_data):
    (source := tmp_path / "source").mkdir()
    for part in ("ham10000", "splits/published", f"isic2018/{TRUTH}.csv"):
        (source / (real_data / part).name).symlink_to((real_data / part).absolute())
    out = prepare("isic2018", tmp_path / "out", source)
    assert read_csv(out / "splits.csv") == read_csv(real_data / "splits/isic2018.csv")
