"""The files of a model repository. scripts/check-triton tests the export command with a real server."""

import shutil

import pytest

from export.triton_repository import check_replaceable, get_bundle_directory, write_models
from tclds_rt import TcldsError


@pytest.fixture
def repository(tmp_path):
    directory = tmp_path / "repository"
    get_bundle_directory(directory).mkdir(parents=True)
    write_models(directory, has_detector=True)
    return directory


def test_models_share_one_bundle_after_repository_is_moved(repository):
    moved = repository.rename(repository.with_name("moved"))
    assert sorted(path.name for path in moved.iterdir()) == ["classify", "find"]
    assert (moved / "find/1/bundle").samefile(get_bundle_directory(moved))


def test_second_export_preserves_edited_config(repository):
    config_path = repository / "find/config.pbtxt"
    config_path.write_text("edited")
    check_replaceable(repository, has_detector=True)
    write_models(repository, has_detector=True)
    assert config_path.read_text() == "edited"


@pytest.mark.parametrize("file_name", ["find/1/model.py", "classify/config.pbtxt", "manifest.json"])
def test_directory_with_foreign_file_is_rejected(tmp_path, file_name):
    (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file_name).write_text("foreign")
    with pytest.raises(TcldsError, match="choose another directory"):
        check_replaceable(tmp_path, has_detector=True)


def test_export_without_detector_is_rejected_if_find_model_exists(repository):
    with pytest.raises(TcldsError, match="cannot find objects"):
        check_replaceable(repository, has_detector=False)


def test_copied_bundle_in_place_of_link_is_rejected(repository, tmp_path):
    with pytest.raises(TcldsError, match="is a copy"):
        check_replaceable(shutil.copytree(repository, tmp_path / "copy"), has_detector=True)
