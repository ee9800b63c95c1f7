import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from scipy.special import softmax

import sslkd
from sslkd.data.csv_files import read_csv, write_csv


@pytest.fixture(scope="module")
def run(finished, tmp_path_factory):
    return sslkd.load(shutil.copytree(finished, tmp_path_factory.mktemp("moved") / "run"))


def test_predictions_equal_those_of_the_run(run, pictures):
    rows = read_csv(run.folder / "predictions.csv")
    expected = [[float(row[name]) for name in run.classes] for row in rows]
    files = [pictures / f"{row['image']}.png" for row in rows]
    assert_allclose(run.predict(files), expected, atol=1e-5)


def test_every_form_of_an_image_gives_one_answer(run, pictures):
    file, expected = pictures / "p00.png", run.predict(pictures)[:1]
    array = np.asarray(Image.open(file))
    for form in file, str(file), [str(file)], Image.open(file), array, array[None], [array]:
        assert_allclose(run.predict(form), expected, atol=1e-5)
    assert run.predict([]).shape == (0, 3)


def test_the_members_alone_make_up_the_ensemble(run, pictures):
    members = np.log([run.predict(pictures, member=k) for k in (0, 1)])
    assert np.abs(members[0] - members[1]).max() > 0.01
    assert_allclose(softmax(members.mean(0), 1), run.predict(pictures), atol=1e-5)
    with pytest.raises(sslkd.UserError, match="members 0 to 1"):
        run.predict(pictures, member=2)


def test_a_folder_without_images_is_an_error(run, tmp_path):
    with pytest.raises(sslkd.UserError, match="no image"):
        run.predict(tmp_path)


def test_evaluate_repeats_the_runs_test_scores(finished):
    expected = json.loads((finished / "results.json").read_text())["test"]
    assert sslkd.evaluate(finished) == expected | {"notes": []}


def test_evaluate_leaves_out_training_images_and_matches_classes_by_name(
    finished, pictures, tmp_path
):
    spelling = {"blue": " BLUE", "green": "amber", "red": "Red"}
    rows = read_csv(pictures / "labels.csv")
    for row in rows:
        shutil.copy(pictures / f"{row['image']}.png", tmp_path / f"copy_{row['image']}.png")
    renamed = [(f"copy_{row['image']}", spelling[row["label"]]) for row in rows]
    write_csv(tmp_path / "labels.csv", ["image", "label"], renamed)
    scores = sslkd.evaluate(finished, tmp_path)
    assert scores["images"] == 12 and scores["ensemble"]["accuracy"] > 0.8
    notes = " ".join(scores["notes"])
    assert "42 images that the run trained on" in notes and "does not know: amber" in notes


def test_evaluate_refuses_settings_that_would_cut_images_differently(finished):
    with pytest.raises(sslkd.UserError, match=r"cannot set data\.image_size"):
        sslkd.evaluate(finished, settings={"data.image_size": 16})
