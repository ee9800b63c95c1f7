"""TFDS builders of ISIC 2018 and ISIC 2019, which write ArrayRecord files without TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from sslkd.data.downloads import download
from sslkd.data.releases import RELEASES, file_name, open_release
from sslkd.data.tfds import offline_tfds
from sslkd.errors import UserError

if TYPE_CHECKING:
    import tensorflow_datasets as tfds
else:
    tfds = offline_tfds()

Examples = Iterator[tuple[str, dict[str, Any]]]
_SHARD_IMAGES = 500  # TFDS holds a whole shard in memory.


# The usual GeneratorBasedBuilder shuffles, which needs TensorFlow once a split passes 1 GB.
class _Isic(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Downloads the release of the builder's name, or reads its files below the folder `source`."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, source: Path | None = None, **options: Any) -> None:
        self._source = source
        super().__init__(**{"file_format": "array_record"} | options)

    def _info(self) -> tfds.core.DatasetInfo:
        release = RELEASES[self.name]
        features = {
            "image": tfds.features.Image(encoding_format="jpeg"),
            "label": tfds.features.ClassLabel(names=release.classes),
            "id": tfds.features.Text(),
            "lesion_id": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage="https://challenge.isic-archive.com/data/",
            license=release.credit,
            disable_shuffling=True,
        )

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        with contextlib.ExitStack() as self._open_files:
            try:
                super()._download_and_prepare(dl_manager, download_config)
            except RuntimeError as error:  # How ArrayRecord reports a full disk.
                raise UserError(f"Cannot write {self.name}: {error}") from error

    def _log_download_bytes(self) -> None:
        """Keeps TFDS from announcing a download of "Unknown size", even from a `source`."""

    def _log_download_done(self) -> None:
        """Keeps TFDS from naming a folder that is not the one to give as `data.path`."""

    def _shard_iterators_per_split(
        self, dl_manager: Any
    ) -> dict[str, list[Callable[[], Examples]]]:
        release, folder = RELEASES[self.name], self._source or Path(dl_manager.download_dir)
        # TFDS's own downloader has no time limit, and holds up Ctrl-C until a file is finished.
        for url in () if self._source else release.urls:
            download(url, folder / file_name(url))
        rows = self._open_files.enter_context(open_release(release, folder))
        return {split: _shards(rows[rows["split"] == split]) for split in release.sizes}


class Isic2018(_Isic):
    """The training images of ISIC 2018 task 3 (HAM10000), in the paper's three splits."""


class Isic2019(_Isic):
    """The training images of ISIC 2019, as one split. Some have no lesion id."""


BUILDERS = {builder.name: builder for builder in (Isic2018, Isic2019)}


def _shards(rows: pd.DataFrame) -> list[Callable[[], Examples]]:
    starts = range(0, len(rows), _SHARD_IMAGES)
    return [functools.partial(_examples, rows.iloc[i : i + _SHARD_IMAGES]) for i in starts]


def _examples(rows: pd.DataFrame) -> Examples:
    for image, label, lesion, source in rows[["id", "label", "group", "source"]].to_numpy():
        yield image, {"image": source.read(), "label": label, "id": image, "lesion_id": lesion}
