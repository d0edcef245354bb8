"""Gallery mutations through the API, and their undo."""

from contextlib import closing

import numpy as np
import pytest

from tclds_rt.gallery.store import Gallery
from tclds_rt.web.undo import UndoAction, UndoRegistry
from tests.polling import wait_until


@pytest.mark.slow
def test_undo_restores_gallery_exactly_once(start_server, enrolled_classifier, encode_image, gallery_path):
    def read_gallery_state():
        with closing(Gallery(gallery_path)) as gallery:
            return enrolled_classifier.origin, sorted(
                filter(None, (gallery.get_context(id) for _, id, _ in gallery.list_images()))
            )

    client = start_server()
    upload = {"photos": ("a.jpg", encode_image("rocket"))}
    assert "Undo" not in client.post("api/enroll?name=cup&box=0.1,0.1,0.9,0.9", files=upload).headers
    client.post("api/background", files=upload)
    initial_state = read_gallery_state()
    for method, path, query, options in [
        ("DELETE", f"photos/{enrolled_classifier.photo_ids['cup'][-1]}", {}, {}),
        ("POST", "enroll", {"name": "cat"}, {"files": upload}),
        ("POST", "enroll", {"name": "rocket"}, {"files": upload}),
        ("POST", "background", {"box": "0,0,0.5,0.5"}, {"files": upload}),
        ("PATCH", "classes", {"name": "cat"}, {"json": {"name": " kitten "}}),
        ("DELETE", "classes", {"name": "cup"}, {}),
        ("DELETE", "background", {}, {}),
    ]:
        undo_id = client.request(method, f"api/{path}", params=query | {"undoable": True}, **options).headers["Undo"]
        assert read_gallery_state() != initial_state
        assert [client.post(f"api/undo/{undo_id}").status_code for _ in range(2)] == [204, 400]
        assert read_gallery_state() == initial_state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "expected_count"),
    [
        ("add-abc remove add-ab undo-1 undo-2", 3),
        ("add-abc remove add-ab undo-2 undo-1", 3),
        ("add-ab remove add-ac undo-1 undo-2", 2),
        ("add-ab remove undo-1 undo-0", 0),
        ("add-ab remove add-a undo-1 undo-0", 1),
        ("add-ab remove add-a undo-1 remove undo-4 undo-2", 2),
        ("add-ab remove add-a undo-1 undo-0 undo-2", 0),
    ],
)
def test_undo_reverts_only_its_own_change(start_server, classifier, encode_image, steps, expected_count):
    client = start_server()
    responses = []
    for step in steps.split():
        operation, _, argument = step.partition("-")
        if operation == "add":
            files = [("photos", (f"{letter}.jpg", encode_image("chelsea", ord(letter)))) for letter in argument]
            response = client.post("api/enroll?name=cat&undoable=true", files=files)
        elif operation == "remove":
            response = client.delete("api/classes?name=cat&undoable=true")
        else:
            response = client.post(f"api/undo/{responses[int(argument)].headers['Undo']}")
        responses.append(response.raise_for_status())
    assert classifier.classes.get("cat", 0) == expected_count


@pytest.mark.slow
def test_undo_restores_threshold_with_last_class(start_server, enrolled_classifier):
    client = start_server()
    enrolled_classifier.remove("cup")
    enrolled_classifier.keep_threshold(0.75)
    undo_id = client.delete("api/classes?name=cat&undoable=true").headers["Undo"]
    assert enrolled_classifier.kept_thresholds == {}
    assert client.post(f"api/undo/{undo_id}").is_success
    assert enrolled_classifier.kept_thresholds == {"classify": 0.75}


@pytest.mark.slow
def test_failed_undo_can_be_retried(start_server, enrolled_classifier):
    client = start_server()
    undo_id = client.patch("api/classes?name=cat&undoable=true", json={"name": "kitten"}).headers["Undo"]
    enrolled_classifier.rename("cup", "cat")
    assert "already has" in client.post(f"api/undo/{undo_id}").json()["detail"]
    enrolled_classifier.rename("cat", "cup")
    assert client.post(f"api/undo/{undo_id}").is_success
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2}


def test_undo_with_images_expires(monkeypatch):
    monkeypatch.setattr("tclds_rt.web.undo.IMAGE_RETENTION_SECONDS", 0.01)
    registry = UndoRegistry()
    registry.add_action(UndoAction(list, contains_images=True))
    permanent_id = registry.add_action(UndoAction(list))
    wait_until(lambda: list(registry._actions) == [permanent_id])


@pytest.mark.slow
def test_corrupt_gallery_error_suggests_backup(start_server, enrolled_classifier, gallery_path):
    client = start_server()
    gallery_path.write_bytes(b"not a database" * 100)
    for path in ("classes", "background", "check"):
        assert client.get(f"api/{path}").json()["detail"].endswith("restore a backup")
    assert client.get("api/status").json()["gallery"] is None


@pytest.mark.slow
def test_added_images_follow_concurrent_rename(enrolled_classifier):
    def generate_images():
        enrolled_classifier.rename("cat", "kitten")
        yield np.full((64, 64, 3), 90, np.uint8)

    added = enrolled_classifier.add_images("cat", generate_images())
    assert (added.label, added.image_count) == ("kitten", 3)
    assert added.ids == enrolled_classifier.photo_ids["kitten"][-1:]
    assert enrolled_classifier.classes == {"cup": 2, "kitten": 3}


@pytest.mark.slow
def test_anchor_selects_class_and_duplicates_have_no_ids(enrolled_classifier):
    image = np.full((64, 64, 3), 90, np.uint8)
    assert (
        enrolled_classifier.add_images("old name", image, anchor_id=enrolled_classifier.photo_ids["cup"][0]).label
        == "cup"
    )
    assert enrolled_classifier.add_images("cup", image).ids == []
    assert enrolled_classifier.add_images(None, image).ids == enrolled_classifier.background_ids
