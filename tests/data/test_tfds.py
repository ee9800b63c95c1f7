import pytest

from sslkd.data.tfds import offline_tfds
from sslkd.errors import UserError

pytest.importorskip("array_record")


def prepare(folder, paths):
    tfds = offline_tfds()

    class Moles(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = "moles"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=["nv", "mel"]),
                "id": tfds.features.Text(),
                "lesion_id": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples(0, 21),
                "test": self._generate_examples(21, 24),
            }

        def _generate_examples(self, start, stop):
            for n in range(start, stop):
                label = -1 if n == 0 else n % 2
                yield n, {"image": paths[n], "label": label, "id": f"{n:02d}", "lesion_id": f"L{n}"}

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Moles(data_dir=folder, file_format="array_record").download_and_prepare(download_config=config)


def test_a_prepared_data_set(tmp_path, load, save_images):
    prepare(tmp_path / "tfds", save_images(*(f"files/{n % 2}/{n:02d}.png" for n in range(24))))
    dataset = load("tfds:moles", images=tmp_path / "tfds")
    assert list(dataset.ids) == [f"{n:02d}" for n in range(24)]
    assert list(dataset.labels[:3]) == ["", "mel", "nv"] and dataset.groups[5] == "L5"
    assert list(dataset.splits == "test") == [False] * 21 + [True] * 3
    assert sum(dataset.splits == "validation") == 2
    assert list(dataset.store.digests[::2]) == list(load("files").store.digests[:12])


@pytest.mark.parametrize("name", ["absent", "not a name"])
def test_a_data_set_that_is_not_prepared(tmp_path, load, name):
    with pytest.raises(UserError, match="no prepared data set"):
        load(f"tfds:{name}", images=tmp_path)
