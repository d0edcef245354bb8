"""Selects the model for a gallery. By default it is the model that enrolled the gallery's images."""

import json
import logging
import os
from pathlib import Path

from tclds_rt.bundle.catalogue import DEFAULT, MODELS_BY_NAME, PretrainedModel
from tclds_rt.bundle.loading import open_bundle
from tclds_rt.bundle.reading import MANIFEST_FILE, Bundle
from tclds_rt.gallery.store import Gallery

log = logging.getLogger(__name__)


def open_model(gallery: Gallery, model: str | os.PathLike[str] | None) -> tuple[Bundle, str]:
    """Return the bundle of `model`, $TCLDS_MODEL or `gallery`, and the name under which a gallery records it."""
    name = os.fspath(model or os.environ.get("TCLDS_MODEL") or "") or _select_gallery_model(gallery)
    is_directory = bool(name) and Path(name).is_dir()
    return open_bundle(name), os.path.realpath(name) if is_directory else name or DEFAULT.name


def _select_gallery_model(gallery: Gallery) -> str:
    """Return the name of the model for `gallery`, or "" for the default model."""
    name, fingerprint = gallery.get_enrollment_model() or _infer_enrollment_model(gallery)
    if name == DEFAULT.name or not gallery.count_images():
        return ""
    default_fingerprint = _read_fingerprint(DEFAULT)
    is_migrated = fingerprint != default_fingerprint and gallery.has_all_descriptors(default_fingerprint)
    if not is_migrated and (name in MODELS_BY_NAME or _is_bundle_path(name)):
        log.info("Using the model %s, which %s was made with", name, gallery.path)
        return name
    if name or not is_migrated:
        description = name or f"whose fingerprint is {fingerprint}"
        message = "%s was made with the model %s, but %s is used: select a model with --model"
        log.warning(message, gallery.path, description, DEFAULT.name)
    return ""


def _infer_enrollment_model(gallery: Gallery) -> tuple[str, str]:
    """Return the name and fingerprint of a `gallery`'s unrecorded model. The name is "" unless it is pretrained."""
    if (fingerprint := gallery.get_oldest_fingerprint()) is None:
        return DEFAULT.name, ""
    for name, model in MODELS_BY_NAME.items():
        if fingerprint in (_read_fingerprint(model), *model.former_fingerprints):
            return name, fingerprint
    return "", fingerprint


def _read_fingerprint(model: PretrainedModel) -> str:
    return json.loads((model.template_directory / MANIFEST_FILE).read_bytes())["fingerprint"]


def _is_bundle_path(name: str) -> bool:
    """Accept only a real, absolute path, so that a received gallery cannot select a directory that came with it."""
    return name == os.path.realpath(name) and os.path.isfile(Path(name, MANIFEST_FILE))  # noqa: PTH113  # Never raises.
