"""A run's output directory: its settings, the state to resume from, its metrics and its checkpoints."""

import csv
import io
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from filelock import FileLock, Timeout

from tclds_rt.errors import TcldsError
from tclds_rt.files import write_atomically
from training.data.layouts import Layout, find_layout

MetricsRow: TypeAlias = dict[str, Any]
"""One row of metrics.csv, keyed by column name."""


class RunDirectory:
    """The paths of a run's files, and access to its settings and state."""

    def __init__(self, path: Path, trains_model_head: bool = True) -> None:
        """Without `trains_model_head` the run produces only a backbone, so the best checkpoint is backbone.ckpt."""
        self.path = path
        self.pretrained_checkpoint = path / "pretrained.ckpt"
        self.best_checkpoint = path / ("best.ckpt" if trains_model_head else "backbone.ckpt")
        self.metrics_path = path / "metrics.csv"
        self.curves_path = path / "curves.png"
        self.feature_cache_directory = path / ".features"
        self._settings_path = path / "run.json"
        self._state_path = path / "resume.pt"

    @contextmanager
    def acquire_lock(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the directory for the run with `settings`, and write them to run.json.

        Raise `TcldsError` if another run holds the lock, or has left results that were made with other settings.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise TcldsError(f"{self.path} is in use by an active run: choose another --out") from None
        with lock:
            self._check_previous_run(settings)
            write_atomically(self._settings_path, json.dumps(settings, indent=2).encode())
            yield

    def _check_previous_run(self, settings: dict[str, Any]) -> None:
        if not self._state_path.exists() and not any(self.path.glob("*.ckpt")):
            return
        try:
            previous_settings = json.loads(self._settings_path.read_text())
        except (FileNotFoundError, ValueError):
            raise TcldsError(f"{self.path} contains results of an unknown run: choose another --out") from None
        if difference := _format_first_difference(previous_settings, settings):
            raise TcldsError(f"{self.path} contains another run ({difference}): choose another --out, or delete it")

    def load_state(self) -> dict[str, Any] | None:
        """Return the state to resume from, or None if there is none. Loading runs no pickled code."""
        if not self._state_path.exists():
            return None
        try:
            return torch.load(self._state_path, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError, pickle.UnpicklingError) as error:
            raise TcldsError(f"{self._state_path}: damaged. Delete it to train from the start") from error

    def save_state(self, state: dict[str, Any]) -> None:
        """Write `state` to resume.pt atomically."""
        buffer = io.BytesIO()
        torch.save(state, buffer)
        write_atomically(self._state_path, buffer.getvalue())

    def delete_state(self) -> None:
        """Delete resume.pt, which is most of the directory's size, from a run that will not be resumed."""
        self._state_path.unlink(missing_ok=True)

    def save_metrics(self, rows: list[MetricsRow]) -> None:
        """Write `rows` to metrics.csv atomically."""
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.metrics_path, buffer.getvalue().encode())


def find_layout_for_run(data_directory: Path, output_directory: Path) -> Layout:
    """Return the layout of `data_directory`, or raise `TcldsError` if `output_directory` contains any of its images.

    Run directories are skipped when a data set is read, so the run would hide those images.
    """
    layout = find_layout(data_directory)
    resolved_output = output_directory.resolve()
    if output_directory.is_dir() and not data_directory.resolve().is_relative_to(resolved_output):
        for name, paths in layout.classes.items():
            if any(parent.resolve().is_relative_to(resolved_output) for parent in {path.parent for path in paths}):
                raise TcldsError(f"{output_directory} contains images of the class {name!r}: choose another --out")
    return layout


def _format_first_difference(previous: Any, current: Any, name: str = "") -> str | None:
    """Return a message about the first field that differs between the nested settings `previous` and `current`."""
    if isinstance(previous, dict) and isinstance(current, dict):
        differences = (
            _format_first_difference(previous.get(key), current.get(key), f"{name}.{key}".lstrip("."))
            for key in current | previous
        )
        return next(filter(None, differences), None)
    return None if previous == current else f"{name} was {previous}, and is now {current}"
