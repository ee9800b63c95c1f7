"""The official files of the ISIC challenges: where they are published, and what they must hold."""

import contextlib
import dataclasses
import functools
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import pandas as pd

from sslkd.config import get_default_config
from sslkd.data.images import PackedImage, find_files, find_images
from sslkd.data.isic import isic_key, read_lesions
from sslkd.data.label_table import read_labels
from sslkd.data.name_matching import without_extension
from sslkd.data.store import check_images
from sslkd.data.tables import Table, read_table
from sslkd.errors import UserError, format_list


@dataclasses.dataclass(frozen=True, kw_only=True)
class Release:
    """A published data set.

    Attributes:
        images: The address of the archive of images.
        labels: The address of the one-hot ground truth, which may be zipped.
        lesions: The address of the table of lesion ids.
        partition: The addresses of the paper's lists of training, validation and test images.
        classes: The classes that the ground truth marks.
        sizes: The number of images in each split.
        credit: Whose images they are, and on what terms.
    """

    images: str
    labels: str
    lesions: str
    partition: tuple[str, ...] = ()
    classes: tuple[str, ...]
    sizes: Mapping[str, int]
    credit: str

    @property
    def urls(self) -> tuple[str, ...]:
        """Every address. The largest file is last, so that a wrong address shows early."""
        return (*self.partition, self.labels, self.lesions, self.images)


_2018 = "https://isic-archive.s3.amazonaws.com/challenges/2018/ISIC2018_Task3_Training"
_2019 = "https://isic-challenge-data.s3.amazonaws.com/2019/ISIC_2019_Training"
_PEFAT = (
    "https://raw.githubusercontent.com/maxwell0027/PEFAT/"
    "ea2d5ce06e04f2642ab951d6357166b0f80c9beb/data/skin"
)
RELEASES = {
    "isic2018": Release(
        images=f"{_2018}_Input.zip",
        labels=f"{_2018}_GroundTruth.zip",
        lesions=f"{_2018}_LesionGroupings.csv",
        partition=tuple(f"{_PEFAT}/{name}.csv" for name in ("training", "validation", "testing")),
        classes=("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"),
        sizes={"train": 7_012, "validation": 1_000, "test": 2_003},
        credit="HAM10000, by the ViDIR Group of the Medical University of Vienna. CC BY-NC 4.0.",
    ),
    "isic2019": Release(
        images=f"{_2019}_Input.zip",
        labels=f"{_2019}_GroundTruth.csv",
        lesions=f"{_2019}_Metadata.csv",
        classes=("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"),
        sizes={"train": 25_331},
        credit="BCN_20000 (Hospital Clínic de Barcelona), HAM10000 and MSK. CC BY-NC 4.0.",
    ),
}
# HAM10000's own table has the same lesion ids as the challenge's.
_STAND_INS = {"ISIC2018_Task3_Training_LesionGroupings.csv": "HAM10000_metadata.csv"}
_REPLACE = "Replace that file, or delete it if sslkd downloaded it."


def file_name(url: str) -> str:
    """What the file at `url` is called on disk."""
    return PurePosixPath(url).name


@contextlib.contextmanager
def open_release(release: Release, folder: Path) -> Iterator[pd.DataFrame]:
    """Yields the rows of `Records` for the files below `folder`, once all have proved whole."""
    paths = _locate(release, folder)
    rows = _read_rows(release, paths)
    with _open_images(paths[release.images]) as images:
        sources = [images.get(isic_key(image)) for image in rows["id"]]
        rows = rows.assign(source=pd.Series(sources, rows.index, dtype=object))
        if len(missing := rows["id"][rows["source"].isna()]):
            raise UserError(
                f"{paths[release.images]} lacks {len(missing):,} of the {len(rows):,} images of "
                f"{release.images}: {format_list(missing)}."
            )
        check_images(
            rows["source"].tolist(), [f"{x} in {paths[release.images]}" for x in rows["id"]]
        )
        yield rows


def _locate(release: Release, folder: Path) -> dict[str, Path]:
    """The file for each address, or what was extracted from it. Of namesakes, the least deep."""
    names = sorted(find_files(folder), key=lambda name: -name.count("/"))
    files = {file_name(name): folder / name for name in names}
    paths = {}
    for url in release.urls:
        name = file_name(url)
        forms = (name, name.replace(".zip", ".csv"), _STAND_INS.get(name))
        if found := [files[form] for form in forms if form in files]:
            paths[url] = found[0]
    if release.images not in paths:
        # Other copies spread the images over folders with other names.
        extracted = PurePosixPath(release.images).stem
        homes = [path.parent for path in files.values() if path.parent.name == extracted]
        if homes or any(without_extension(name) != name for name in files):
            paths[release.images] = homes[0] if homes else folder
    if missing := [f"\n  {file_name(url)}, from {url}" for url in release.urls if url not in paths]:
        raise UserError(f"These files are missing from {folder}:{''.join(missing)}")
    return paths


def _read_rows(release: Release, paths: Mapping[str, Path]) -> pd.DataFrame:
    """The `id`, `label`, `group` and `split` of every image, sorted."""
    labels, lesions = paths[release.labels], paths[release.lesions]
    rows = read_labels(_read_table(labels), get_default_config().data).rows.sort_values("id")
    known, total = rows["label"].isin(release.classes).sum(), sum(release.sizes.values())
    if not known == len(rows) == total:
        raise UserError(
            f"{labels} is not the official table, which has {total:,} rows of the classes "
            f"{format_list(release.classes)}. It has {known:,} such rows of {len(rows):,}. "
            f"{_REPLACE}"
        )
    rows["group"] = rows["id"].map(isic_key).map(read_lesions(read_table(lesions))[0])
    if len(unlisted := rows["id"][rows["group"].isna()]):
        raise UserError(f"{lesions} has no row for {format_list(unlisted)}. {_REPLACE}")
    if release.partition:
        lists = [paths[url] for url in release.partition]
        rows["split"] = _papers_split(rows["id"], *map(read_table, lists))
        if (sizes := rows["split"].value_counts().to_dict()) != release.sizes:
            raise UserError(
                f"One of {format_list(lists)} is not as published: they give {sizes} images, not "
                f"{release.sizes}. {_REPLACE}"
            )
    return rows


def _papers_split(ids: pd.Series, training: Table, validation: Table, testing: Table) -> pd.Series:
    """The split of each image.

    The published validation list is a part of the test list, so tuning on it would leak. The
    images that no list names are exactly as many, and take its place.
    """
    splits = pd.Series("validation", ids.index, dtype=object)
    for table, split in [(training, "train"), (validation, "test"), (testing, "test")]:
        splits[ids.isin(table[table.id_column])] = split
    return splits


def _read_table(path: Path) -> Table:
    """Reads a table, or the one in the archive of its name."""
    if path.suffix != ".zip":
        return read_table(path)
    with _open_archive(path) as archive, tempfile.TemporaryDirectory() as folder:
        members = {file_name(member): member for member in archive.namelist()}
        if (name := f"{path.stem}.csv") not in members:
            raise UserError(f"{path} does not hold {name}. {_REPLACE}")
        table = read_table(Path(archive.extract(members[name], folder)))
    return dataclasses.replace(table, path=path)


@contextlib.contextmanager
def _open_images(path: Path) -> Iterator[dict[str, PackedImage]]:
    """Yields the images in an archive or below a folder, by their `isic_key`."""
    if path.is_dir():
        files = find_images(path).values()
        yield {isic_key(file.name): PackedImage(file.read_bytes) for file in files}
        return
    with _open_archive(path) as archive:
        yield {
            isic_key(file_name(member)): PackedImage(functools.partial(archive.read, member))
            for member in archive.namelist()
        }


@contextlib.contextmanager
def _open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). {_REPLACE}") from error
