"""Input that a route would ignore is rejected."""

import re

import pytest

pytestmark = pytest.mark.slow


def test_unknown_input_is_rejected_by_name(start_server, enrolled_classifier, encode_image):
    client = start_server()
    files = {"photos": ("a.jpg", encode_image("rocket"))}
    box = "0.1,0.1,0.5,0.5"
    for method, path, options, expected_fragment in [
        ("POST", "enroll?name=cat", {"files": files, "data": {"box": box}}, "box: send it in the URL"),
        ("POST", "enroll", {"files": files, "data": {"name": "cat"}}, "name: send it in the URL"),
        ("POST", f"enroll?name=cat&roi={box}", {"files": files}, "roi: unknown"),
        ("POST", "enroll?name=cat", {"files": files | {"photo": files["photos"]}}, "photo: unknown"),
        ("POST", "enroll?name=cat&name=cup", {"files": files}, "name: given more than once"),
        ("POST", "background?name=cat", {"files": files}, "name: unknown"),
        ("POST", f"classify?box={box}&threshold=0.9", {"files": files}, "box: unknown.*threshold: unknown.*pictures"),
        ("POST", "find?threshold=0.9", {"files": files}, "threshold: unknown"),
        ("POST", "preview", {"files": [("photos", files["photos"])] * 2}, "one image"),
        ("PATCH", "classes?name=cat", {"json": {"name": "kitten", "merge": True}}, "merge"),
        ("DELETE", "classes?name=cat", {"data": {"undoable": "true"}}, "undoable: send it in the URL"),
        ("DELETE", "classes?name=cat", {"json": {"undoable": True}}, "takes no body"),
        ("DELETE", "classes?name=cat&photo=1", {}, "photo: unknown"),
    ]:
        response = client.request(method, f"api/{path}", **options)
        assert response.is_client_error, path
        assert re.search(expected_fragment, response.json()["detail"])
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2} and enrolled_classifier.background_ids == []
