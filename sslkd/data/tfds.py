"""A data set that TensorFlow Datasets has prepared, read without TensorFlow or the network."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import filelock
from ml_collections import ConfigDict

from sslkd.data.images import PackedImage
from sslkd.data.label_table import GROUP_COLUMNS
from sslkd.data.records import SPLIT_NAMES, Records, as_rows
from sslkd.errors import UserError, format_list, make_unknown_name_error
from sslkd.files import get_cache_directory, write_text


@functools.cache
def offline_tfds() -> ModuleType:
    """Imports TFDS with its look-ups of Google Cloud and of community data sets turned off."""
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def read_tfds(name: str, folder: Path | None, data: ConfigDict) -> Records:
    """Reads the labels of `name` from the `data_dir` that is `folder`, or else from TFDS's own."""
    tfds = offline_tfds()
    builder = _prepared(tfds, name, folder)
    features = dict(builder.info.features.items())
    images = [key for key, kind in features.items() if isinstance(kind, tfds.features.Image)]
    classes = [key for key, kind in features.items() if isinstance(kind, tfds.features.ClassLabel)]
    plain = [key for key in features if key not in images]
    image = _feature("", ["image", *images], images)
    label = _feature(data.label_column, ["label", *classes], plain)
    identifier = _feature(data.id_column, ["id", "image_id", "file_name", "image/filename"], plain)
    group = _feature(data.group_column, list(GROUP_COLUMNS), plain)
    if not (image and label):
        raise UserError(f"tfds:{name} needs an image and a label, but has {format_list(features)}.")

    used = sorted(split for split in builder.info.splits if split in SPLIT_NAMES)
    unused = sorted(set(builder.info.splits) - set(used))
    if not used:
        used, unused = unused, []
    decoders = {key: tfds.decode.SkipDecoding() for key in images}
    rows: dict[str, list[object]] = {key: [] for key in ("id", "label", "group", "split", "source")}
    for split in used:
        try:
            examples = builder.as_data_source(split, decoders=decoders)
            summaries = _summaries(builder, examples, split, [image, identifier, label, group])
        except (RuntimeError, ValueError, IndexError) as error:
            raise UserError(
                f"{builder.data_dir} is damaged ({error}). Delete it and prepare it again."
            ) from error
        for position, (digest, *texts) in enumerate(summaries):
            rows["id"].append(texts[0] or f"{split}/{position}")
            rows["label"].append(texts[1])
            rows["group"].append(texts[2])
            rows["split"].append(SPLIT_NAMES.get(split, "train"))
            read = functools.partial(_read, examples, position, image)
            rows["source"].append(PackedImage(read, digest))
    frame = as_rows(**rows)
    notes = [f"tfds:{name}: labels in {label!r}, splits {format_list(used)}."]
    if frame["id"].duplicated().any():
        raise UserError(f"The feature {identifier!r} of tfds:{name} repeats. Set data.id_column.")
    if group:
        notes.append(f"Groups come from {group!r}.")
    if unused:
        notes.append(f"Splits not used: {format_list(unused)}.")
    return Records(frame, tuple(notes))


def _prepared(tfds: ModuleType, name: str, folder: Path | None) -> Any:
    advice = "Prepare it with file_format='array_record', and set data.images to its data_dir."
    try:
        builder = tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"Found no prepared data set tfds:{name}. {advice}") from error
    if builder.info.file_format not in tfds.core.FileFormat.with_random_access():
        raise UserError(f"tfds:{name} is in a format that needs TensorFlow. {advice}")
    return builder


def _summaries(builder: Any, examples: Any, split: str, wanted: list[str]) -> list[list[str]]:
    """The `wanted` features of each example as text, cached until any file of the set changes.

    A record can only be read whole, so without the cache every start would read all the images.
    """
    folder = Path(builder.data_dir).resolve()
    files = {path.name: path.stat() for path in sorted(folder.iterdir())}
    stamp = [[name, x.st_size, x.st_mtime_ns, x.st_ctime_ns] for name, x in files.items()]
    slot = hashlib.sha256(repr((str(folder), split, wanted)).encode()).hexdigest()[:32]
    entry = get_cache_directory("tfds") / f"{slot}.json"
    with filelock.FileLock(entry.with_suffix(".lock")):
        with contextlib.suppress(FileNotFoundError, ValueError):
            if (cached := json.loads(entry.read_bytes()))["stamp"] == stamp:
                return cached["summaries"]
        features = builder.info.features
        summaries = [[_text(example, key, features) for key in wanted] for example in examples]
        write_text(entry, json.dumps({"stamp": stamp, "summaries": summaries}))
    return summaries


def _text(example: Mapping[str, Any], key: str, features: Any) -> str:
    """The name of a class, the digest of an image, or any other value as it prints."""
    if not key:
        return ""
    value, kinds = example[key], offline_tfds().features
    if isinstance(features[key], kinds.ClassLabel):
        return features[key].int2str(int(value)) if value >= 0 else ""
    if isinstance(features[key], kinds.Image):
        return hashlib.sha256(value).hexdigest()
    return value.decode() if isinstance(value, bytes) else str(value)


def _feature(chosen: str, usual: list[str], available: list[str]) -> str:
    if chosen and chosen not in available:
        raise make_unknown_name_error("feature", chosen, available)
    return chosen or next((name for name in usual if name in available), "")


def _read(examples: Any, position: int, feature: str) -> bytes:
    return examples[position][feature]
