"""Authentication, cross-origin protection and request limits."""

import pytest

pytestmark = pytest.mark.slow

TOKEN = "correct-horse-battery"


def test_every_operation_requires_token(start_server, enrolled_classifier, camera):
    client = start_server(camera.url, token=TOKEN)
    schema = client.get("openapi.json").json()
    operations = [(method, path) for path, methods in schema["paths"].items() for method in methods]
    assert ("get", "/api/live") in operations
    for method, path in operations:
        assert schema["paths"][path][method]["security"]
        for authorization in (
            b"",
            b"Bearer",
            f"Bearer {TOKEN}x".encode(),
            "Bearer 猫".encode(),
            f"Basic {TOKEN}".encode(),
        ):
            response = client.request(
                method, path.format(id=1), params={"name": "cat"}, headers={"Authorization": authorization}
            )
            assert response.status_code == 401
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2}
    assert client.get("api/classes", headers={"Authorization": f"Bearer {TOKEN}", "Host": "robot.test"}).is_success
    assert client.get("").is_success


def test_cross_origin_requests_are_rejected(start_server, enrolled_classifier):
    client = start_server()
    rebound_host = f"site.test:{client.base_url.port}"
    for headers in (
        {"Origin": "https://site.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": rebound_host, "Origin": f"http://{rebound_host}", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.site.test"},
    ):
        assert client.delete("api/classes?name=cat", headers=headers).status_code == 403
        assert client.get("api/photos/1", headers=headers).status_code == 403
    assert "cat" in enrolled_classifier.classes


def test_loopback_host_names_are_accepted(start_server):
    client = start_server()
    for host in ("localhost:9000", "[::1]:9000", "127.0.0.1"):  # as through an SSH tunnel
        assert client.get("api/classes", headers={"Host": host, "Origin": f"http://{host}"}).is_success


def test_page_loads_no_external_resources(start_server):
    client = start_server()
    assert client.get("docs").status_code == client.get("redoc").status_code == 404
    assert "default-src 'self'" in client.get("").headers["Content-Security-Policy"]


def test_oversized_request_is_rejected_with_or_without_content_length(start_server, classifier, encode_image):
    client = start_server(max_upload_bytes=200_000)
    upload = ("photos", ("cat.jpg", encode_image("chelsea")))
    sized_request = client.build_request("POST", "api/enroll?name=cat", files=[upload] * 20)
    chunked_request = client.build_request(
        "POST",
        sized_request.url,
        content=iter([sized_request.read()]),
        headers={"Content-Type": sized_request.headers["Content-Type"]},
    )
    assert "Content-Length" not in chunked_request.headers
    for response in map(client.send, (sized_request, chunked_request)):
        assert response.status_code == 413
        assert "0.2 MB" in response.json()["detail"]
    assert client.patch("api/classes?name=cat", json={"name": "a" * 100_000}).status_code == 413
    assert classifier.classes == {}
    assert client.post("api/enroll?name=cat", files=[upload]).json()["added"] == 1


def test_file_count_limit_matches_status(start_server):
    client = start_server()
    max_files = client.get("api/status").json()["max_upload_files"]
    hidden_file = ("photos", (".hidden", b"x"))
    assert "no images" in client.post("api/enroll?name=cat", files=[hidden_file] * max_files).json()["detail"]
    assert str(max_files) in client.post("api/enroll?name=cat", files=[hidden_file] * (max_files + 1)).json()["detail"]
