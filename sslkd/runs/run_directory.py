"""The files of a run, and the rules that keep one run from harming another. See docs/runs.md."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import safetensors
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from sslkd.config import AUTO_KEYS, RUNTIME_KEYS, flatten_config, validate_config
from sslkd.ensemble import Variables
from sslkd.errors import UserError
from sslkd.files import lock_directory, write_bytes, write_text

FORMAT_VERSION = 1
WEIGHTS, EMBEDDINGS = "initial weights", "position embeddings"  # Two parts of a fingerprint.


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    """A folder that holds one run, or is about to."""

    path: Path

    @classmethod
    def from_path(cls, workdir: str | Path) -> RunDirectory:
        """The folder at an absolute path, which Orbax requires."""
        return cls(Path(workdir).expanduser().resolve())

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def finished(self) -> bool:
        """Whether the run is complete: results.json is written last."""
        return (self / "results.json").exists()

    def require_finished(self) -> None:
        """Refuses a folder that is no run, or whose run has not ended."""
        self.read_manifest()
        if not self.finished:
            raise UserError(f"The run in {self.path} is not finished. Train again to resume it.")

    def read_json(self, name: str) -> Any:
        """One of the run's JSON files."""
        try:
            return json.loads((self / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {self / name}: {error}") from error

    def write_json(self, name: str, content: Any) -> None:
        """Writes one of the run's JSON files whole, or not at all."""
        write_text(self / name, json.dumps(content, indent=2, allow_nan=False) + "\n")

    def read_arrays(self, name: str) -> Variables:
        """One of the run's safetensors files, as a tree."""
        try:
            arrays = safetensors.numpy.load_file(self / name)
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read {self / name}: {error}") from error
        return unflatten_dict({tuple(map(unquote, k.split("/"))): x for k, x in arrays.items()})

    def write_arrays(self, name: str, tree: Variables) -> None:
        """Writes a tree of arrays as safetensors, which would scramble a transposed view."""
        arrays = {  # Some of Flax's layers put a slash in a name.
            "/".join(quote(part, safe="") for part in path): np.ascontiguousarray(x)
            for path, x in flatten_dict(tree).items()
        }
        write_bytes(self / name, safetensors.numpy.save(arrays))

    def read_manifest(self) -> dict[str, Any]:
        """config.json, in a format that this version reads."""
        manifest = self.read_json("config.json") if (self / "config.json").exists() else None
        if not isinstance(manifest, dict) or "format_version" not in manifest:
            raise UserError(f"{self.path} is not a run of sslkd: it has no config.json of one.")
        if manifest["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format {manifest['format_version']}, and this sslkd reads "
                f"format {FORMAT_VERSION}. Upgrade sslkd."
            )
        return manifest

    def read_auto_settings(self) -> dict[str, Any]:
        """The settings that the run in this folder, if there is one, chose for itself."""
        return self.read_manifest()["chosen"] if (self / "config.json").exists() else {}

    def check_compatible(self, manifest: dict[str, Any]) -> None:
        """Refuses a folder that holds anything but this very run. Writes nothing.

        The fingerprint is compared only if `manifest` has one, so the config can be checked early.
        """
        if self.path.is_file():
            raise UserError(f"The workdir {self.path} is a file.")
        names = {path.name for path in self.path.glob("*")}
        if names <= {".lock", ".partial.config.json"}:
            return
        if "config.json" not in names:
            raise UserError(f"{self.path} holds files that sslkd did not write. Use a new workdir.")
        stored = self.read_manifest()
        configs = (flatten_config(validate_config(m["config"])) for m in (stored, manifest))
        old, new = (json.loads(json.dumps(x)) for x in configs)  # JSON stores tuples as lists.
        changes = [
            f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
            for key in sorted((old.keys() | new.keys()) - RUNTIME_KEYS)
            if old.get(key) != new.get(key) and not (key in AUTO_KEYS and new[key] is None)
        ]
        was, now = stored["fingerprint"], manifest.get("fingerprint", {})
        # A run without this part hashed resampled embeddings, which no other machine can repeat.
        if EMBEDDINGS in now.keys() - was and old["model.weights"] == new["model.weights"]:
            was |= {part: now[part] for part in (WEIGHTS, EMBEDDINGS)}
        changes += [f"the {part} changed" for part in now if now[part] != was.get(part)]
        if changes:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(changes)}. "
                "Use a new workdir, or undo the change."
            )

    @contextlib.contextmanager
    def acquire(self, manifest: dict[str, Any]) -> Iterator[None]:
        """Holds the folder for the run that `manifest` describes, against any other process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path):
            self.check_compatible(manifest)
            self.write_json("config.json", manifest | self._merge_environments(manifest))
            yield

    def _merge_environments(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """Returns the first start's `devices` and `versions`, and each change under `resumes`."""
        if not (self / "config.json").exists():
            return {}
        stored = self.read_manifest()
        first, current = (
            {key: m[key] for key in ("devices", "versions")} for m in (stored, manifest)
        )
        resumes = stored.get("resumes", [])
        has_changed = current != [first, *resumes][-1]
        return first | {"resumes": [*resumes, current] if has_changed else resumes}
