"""The folder that `sslkd prepare` writes: one ISIC data set, which `data.path` can then name."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ml_collections import ConfigDict

from sslkd.config import get_default_config
from sslkd.data.csv_files import write_csv
from sslkd.data.records import Records, by_id
from sslkd.data.releases import RELEASES
from sslkd.data.tfds import offline_tfds, read_tfds
from sslkd.errors import UserError, make_unknown_name_error
from sslkd.files import create_output_directory, lock_directory

# The first file in the folder. It names the data set, and shows that the rest is ours to replace.
_MARK = "prepared-by-sslkd.{}"


def prepare(name: str, out: str | Path, source: str | Path | None = None) -> Path:
    """Writes a data set in TFDS's format. A second call does only what the first left undone.

    Args:
        name: "isic2018" or "isic2019".
        out: A folder that is new, empty, or from an earlier call.
        source: A folder of the official files, zipped or extracted. Without it they are downloaded.

    Returns:
        The folder `out`, to be given as `data.path`.
    """
    if name not in RELEASES:
        raise make_unknown_name_error("data set", name, RELEASES)
    out, source = Path(out).expanduser(), Path(source).expanduser() if source else None
    if source and not source.is_dir():
        raise UserError(f"The source must be a folder of the official files, and {source} is not.")
    with _claim(out, name):
        from sslkd.data.tfds_builders import BUILDERS  # TFDS is slow to import.

        for abandoned in (out / name).glob("incomplete.*"):
            shutil.rmtree(abandoned)
        config = offline_tfds().download.DownloadConfig(try_download_gcs=False)
        builder = BUILDERS[name](data_dir=out.absolute(), source=source)
        builder.download_and_prepare(download_config=config)
        rows = by_id(read_prepared(out, name, get_default_config().data).rows)
        if RELEASES[name].partition and not (out / "splits.csv").exists():
            write_csv(out / "splits.csv", ["image", "split"], rows[["id", "split"]].to_numpy())
    return out


def prepared_name(folder: Path) -> str | None:
    """The data set that `prepare` has written, or begun to write, in `folder`."""
    return next((name for name in RELEASES if (folder / _MARK.format(name)).exists()), None)


def read_prepared(folder: Path, name: str, data: ConfigDict) -> Records:
    """The records of the data set `name` in a folder from `prepare`."""
    if not any(folder.glob(f"{name}/[0-9]*/dataset_info.json")):
        raise UserError(f"{folder} is not finished. Run: sslkd prepare {name} --out={folder}")
    return read_tfds(name, folder, data)


@contextlib.contextmanager
def _claim(out: Path, name: str) -> Iterator[None]:
    """Holds `out` for the data set `name`, against any other process."""
    if (held := prepared_name(out)) not in (name, None):
        raise UserError(f"{out} holds {held}. Give a new folder as --out.")
    if not held and any(out.glob("*")):
        raise UserError(
            f"{out} holds files that sslkd prepare did not write. Give a new folder as --out, and "
            "this one as --source if they are the official files."
        )
    with lock_directory(create_output_directory(out, _MARK.format(name))):
        yield
