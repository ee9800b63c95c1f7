import collections
import shutil

import numpy as np
import pytest

from sslkd.data.csv_files import write_csv
from sslkd.data.dataset import load_labeled
from sslkd.errors import UserError


def series(folder, count):
    return [f"{folder}/{number}.png" for number in range(count)]


def column(dataset, name):
    return dict(zip(dataset.ids, getattr(dataset, name), strict=True))


def test_digits(load):
    dataset = load("sklearn:digits", image_size=8, crop_fraction=1.0, labeled_fraction=0.05)
    assert dataset.classes == tuple("0123456789") and len(dataset.store) == 1797
    assert list(dataset.store.pixels[0, :8, 0]) == [0, 0, 80, 207, 143, 16, 0, 0]
    assert np.sum(dataset.splits == "labeled") == 70


def test_class_folders(tmp_path, load, save_images):
    save_images(*series("car", 10), *series("train", 10), "Unlabeled/may/1.png", "loose.png")
    (tmp_path / "notes.csv").write_text("Bought in May")
    dataset = load()
    assert dataset.classes == ("car", "train") and list(dataset.ids) == sorted(dataset.ids)
    counts = {"labeled": 14, "validation": 2, "test": 4, "unlabeled": 2}
    assert collections.Counter(dataset.splits) == counts
    assert "notes.csv" in " ".join(dataset.notes)


def test_split_folders_are_obeyed_and_validation_is_drawn(tmp_path, load, save_images):
    save_images(*series("train/cat", 10), *series("train/dog/old", 10), "Test/CAT/1.png")
    save_images("Test/2.png", "unlabeled/cat/1.png")
    shutil.copy(tmp_path / "Test/2.png", tmp_path / "unlabeled/2.png")
    dataset = load()
    assert collections.Counter(zip(dataset.splits, dataset.labels, strict=True)) == {
        **{("labeled", "cat"): 9, ("labeled", "dog"): 9, ("unlabeled", ""): 2},
        **{("validation", "cat"): 1, ("validation", "dog"): 1, ("test", "cat"): 1, ("test", ""): 1},
    }
    assert dataset.overlap == {"validation": 0, "test": 1}


def test_copies_stay_together_whatever_their_label(tmp_path, load, save_images):
    save_images(*series("a", 20))
    for folder in ("b", "unlabeled"):
        shutil.copytree(tmp_path / "a", tmp_path / folder)
    splits = column(load(labeled_fraction=1.0), "splits")
    for number in range(20):
        a, b, unlabeled = (splits[f"{folder}/{number}"] for folder in ("a", "b", "unlabeled"))
        assert a == b and unlabeled == a.replace("labeled", "unlabeled")
    assert "test" in splits.values()


def test_the_splits_of_a_run_reproduce_it(tmp_path, load, save_images):
    save_images(
        *series("=a", 10), *series("b, c", 10), "'=d .png", "b, c/0.jpg", "007.png", "7.png"
    )
    first = load(labeled_fraction=0.3)
    write_csv(tmp_path / "splits.csv", ["image", "split"], column(first, "splits").items())
    again = load(splits=tmp_path / "splits.csv", labeled_fraction=0.9, seed=5)
    for name in ("splits", "labels", "groups"):
        assert column(again, name) == column(first, name)
    np.testing.assert_array_equal(again.store.pixels, first.store.pixels)


def test_hidden_labels_do_not_shape_the_classes(tmp_path, load, save_images):
    save_images(*series("images", 6))
    splits = ["labeled", "labeled", "unlabeled", "unlabeled", "validation", "test"]
    write_csv(tmp_path / "splits.csv", ["image", "split"], enumerate(splits))
    write_csv(tmp_path / "labels.csv", ["image", "label"], enumerate("Abaaca"))
    dataset = load(splits=tmp_path / "splits.csv")
    assert dataset.classes == ("A", "b") and "".join(dataset.labels) == "AbAAcA"
    assert dataset.notes[-1].endswith("never predicted: c.")


def test_rows_that_the_splits_leave_out_are_not_opened(tmp_path, load, save_images):
    save_images("1.png", "2.png")
    (tmp_path / "3.png").write_text("damaged")
    write_csv(tmp_path / "labels.csv", ["image", "label"], enumerate("abab", start=1))
    (splits := tmp_path / "splits.csv").write_text("image,split\n1.png,train\n2,train\n")
    assert list(load(splits=splits).ids) == ["1", "2"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,holdout", "row 4 has 'holdout'"),
        ("c,labeled", "with no label: c"),
        ("a/1.png,test", "conflicting rows for a/1"),
        ("1,test", "more than one image is called 1"),
        ("d,test", "Cannot find 1 .*: d"),
    ],
)
def test_a_bad_splits_file_is_refused_before_decoding(tmp_path, load, save_images, row, message):
    for path in save_images("a/1.png", "b/1.png", "c.png"):
        path.write_text("damaged")
    (splits := tmp_path / "splits.csv").write_text(f"image,split\na/1,train\nb/1,train\n{row}\n")
    with pytest.raises(UserError, match=message):
        load(splits=splits)


def test_an_empty_splits_file_is_refused(tmp_path, load, save_images):
    save_images("a/1.png", "b/1.png")
    (splits := tmp_path / "splits.csv").write_text("image,split\n")
    with pytest.raises(UserError, match="lists no image"):
        load(splits=splits)


@pytest.mark.parametrize(
    ("images", "path", "message"),
    [
        ([], "", "no images"),
        ([], "nowhere", "no file or folder"),
        (["a/1.png", "2.png"], "", "two classes, but found 'a'"),
        (["train/a/1.png", "train/b/1.png", "extra/1.png"], "", r"other folders .*\(extra\)"),
    ],
)
def test_a_bad_folder_is_refused(load, save_images, images, path, message):
    save_images(*images)
    with pytest.raises(UserError, match=message):
        load(path)


def test_load_labeled_makes_a_test_set_of_all_labeled_images(load, save_images):
    save_images("train/a/1.png", "test/a/2.png", "unlabeled/3.png")
    dataset = load(reader=load_labeled)
    assert column(dataset, "splits") == {"test/a/2": "test", "train/a/1": "test"}
    assert dataset.classes == ("a",)


def test_real_x_rays_are_split_by_patient(load, real_data):
    dataset = load(real_data / "chestxray14", label_column="View Position")
    assert dataset.classes == ("AP", "PA") and len(dataset.ids) == 621
    assert len(set(zip(dataset.groups, dataset.splits, strict=True))) == len(set(dataset.groups))


def test_training_on_validation_keeps_the_test_set(load):
    usual, joined = (load("sklearn:digits", train_on_validation=x).splits for x in (False, True))
    assert "validation" in usual and set(joined) == {"labeled", "test"}
    assert ((usual == "test") == (joined == "test")).all()


def test_our_own_predictions_are_never_taken_for_labels(tmp_path, save_images, load):
    save_images("a/1.png", "b/2.png")
    (tmp_path / "out.csv").write_text("image,a,b,label,confidence,disagreement\na/1,.1,.9,b,.9,0\n")
    assert list(load().labels) == ["a", "b"]


def test_class_folders_that_differ_only_in_spelling_are_refused(save_images, load):
    save_images("1/1.png", "1.0/2.png", "b/3.png")
    with pytest.raises(UserError, match="would be one class"):
        load()
