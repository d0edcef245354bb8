"""Property-based tests of the manifest parser."""

import json
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tclds_rt import TcldsError
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.manifest import Manifest
from tclds_rt.bundle.reading import MANIFEST_FILE, Bundle

VALID_FIELDS = json.loads((DEFAULT.template_directory / MANIFEST_FILE).read_text()) | {"files": {}}
FRACTIONS = st.floats(0, 1)
NUMBERS = st.integers() | st.floats() | FRACTIONS
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(),
    lambda children: st.lists(children, max_size=5) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=8,
)
hypothesis_settings = settings(max_examples=100, deadline=None, derandomize=True)


def parse_manifest(content):
    """Return the manifest in `content`, or None if it is rejected with a TcldsError that names the directory."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, MANIFEST_FILE).write_bytes(content)
        try:
            return Bundle(directory).manifest
        except TcldsError as error:
            assert directory in str(error)
            return None


@hypothesis_settings
@given(st.binary() | JSON_VALUES.map(lambda value: json.dumps(value).encode()))
@example(b"[" * 100_000)
def test_arbitrary_content_is_rejected(content):
    assert parse_manifest(content) is None


@hypothesis_settings
@given(
    st.dictionaries(st.sampled_from(sorted(VALID_FIELDS)), JSON_VALUES, min_size=1, max_size=1)
    | st.fixed_dictionaries({"views": st.lists(st.tuples(NUMBERS, st.booleans(), NUMBERS, NUMBERS), max_size=2)})
)
@example({"version": "2"})
@example({"version": 0})
@example({"views": [[1e308, False, 0.5, 0.5]]})
def test_changed_field_is_rejected_or_valid(changed_fields):
    if manifest := parse_manifest(json.dumps(VALID_FIELDS | changed_fields).encode()):
        assert manifest.version in (1, 2)
        assert all(0 <= span.start < span.stop <= 99 for view in manifest.views for span in view.to_slices(99, 99))
        assert parse_manifest(manifest.model_dump_json().encode()) == manifest


@hypothesis_settings
@given(name=st.text(), image_size=st.integers(1, 1024), regions=st.lists(st.tuples(*[FRACTIONS] * 4), min_size=1))
def test_manifest_round_trips(name, image_size, regions):
    manifest = Manifest(**VALID_FIELDS | {"backbone": name, "image_size": image_size, "regions": regions})
    assert parse_manifest(manifest.model_dump_json().encode()) == manifest


@hypothesis_settings
@given(st.text("a./\\:\0\n", max_size=6))
@example("a" * 300)
def test_file_name_cannot_escape_directory(name):
    try:
        Manifest(**VALID_FIELDS | {"files": {name: {"size": 0, "sha256": ""}}})
    except ValidationError:
        return
    assert not set(name) & set("/\\:\0\n")
    assert not name.startswith(".")
    assert 0 < len(name) < 256
