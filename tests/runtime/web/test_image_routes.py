"""The routes that classify, enroll and list uploaded images."""

import base64
import io
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from tclds_rt.images.reading import load_image
from tclds_rt.web import enrollment_routes, inference_routes

pytestmark = pytest.mark.slow


def create_form(files):
    return [("photos", file) for file in files.items()]


def compute_mean_difference(jpeg, expected):
    return np.abs(load_image(Image.open(io.BytesIO(jpeg)), 64).astype(int) - load_image(expected, 64)).mean()


def test_upload_result_matches_library(start_server, enrolled_classifier, encode_image, tmp_path):
    client = start_server()
    upload = {"rocket.jpg": encode_image("rocket", 1)}
    (path := tmp_path / "rocket.jpg").write_bytes(upload["rocket.jpg"])
    assert client.post("api/enroll?name=rocket", files=create_form(upload)).json()["photos"] == 1
    assert enrolled_classifier.enroll("rocket", path) == 0
    [response] = client.post("api/classify", files=create_form(upload)).json()
    expected = enrolled_classifier.classify(path)
    assert (response["source"], response["result"]["label"]) == ("rocket.jpg", "rocket")
    assert response["result"]["confidence"] == pytest.approx(expected.confidence)
    assert response["result"]["box"] == pytest.approx(expected.box)


def test_image_formats_are_decoded_upright_and_uncropped(
    start_server, enrolled_classifier, load_sample_image, encode_image
):
    cat = load_sample_image("chelsea")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90 degrees clockwise to display
    gray = cat.convert("L")
    wide = Image.new("RGB", (1200, 300), "grey")
    wide.paste(cat, (1200 - cat.width, 0))
    cases = {
        "rotated.JPG": (encode_image(cat.rotate(90, expand=True).convert("CMYK"), exif=exif), cat),
        "pair.mpo": (encode_image(cat, format="MPO", save_all=True, append_images=[wide]), cat),
        **{f"cat.{suffix}": (encode_image(cat, format=suffix), cat) for suffix in ("webp", "avif", "tiff")},
        "palette.png": (encode_image(cat.quantize(), format="PNG"), cat),
        "alpha.png": (encode_image(cat.convert("RGBA"), format="PNG"), cat),
        "12-bit.png": (encode_image(Image.fromarray(np.asarray(gray).astype(np.uint16) << 4), format="PNG"), gray),
        "no suffix": (encode_image(wide), wide),
    }
    files = create_form({name: data for name, (data, _) in cases.items()})
    responses = start_server().post("api/classify?pictures=true", files=files).json()
    assert [response["source"] for response in responses] == list(cases)
    for response in responses:
        assert compute_mean_difference(base64.b64decode(response["picture"]["jpeg"]), cases[response["source"]][1]) < 4
        assert response["result"]["candidates"][0]["label"] == "cat"


def test_unreadable_file_is_reported_and_nothing_is_added(
    start_server, enrolled_classifier, encode_image, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    client = start_server()
    valid_files = {"good.jpg": encode_image("chelsea", 5)}
    invalid_files = {
        "empty.jpg": b"",
        "trip/猫.jpg": valid_files["good.jpg"][:3000],
        "huge.ppm": b"P6 60000 60000 255 a",
        "a.mp4": b"ab",
    }
    for name, data in invalid_files.items():
        response = client.post("api/enroll?name=cat", files=create_form(valid_files | {name: data}))
        assert response.status_code == 400
        assert response.json()["detail"].startswith(f"{name}: ")
    assert enrolled_classifier.classes["cat"] == 2
    *failed, last = client.post("api/classify", files=create_form(invalid_files | valid_files)).json()
    assert [response["error"].partition(": ")[0] for response in failed] == list(invalid_files)
    assert last["result"]["label"] == "cat"
    assert list(tmp_path.iterdir()) == []


def test_every_upload_gets_result_regardless_of_name(start_server, enrolled_classifier, encode_image):
    names = ["cam/frame", "../x.jpg", "/etc/x.jpg", ".hidden.jpg", "a/.b/c.jpg", "clip.mp4", "twice.jpg", "twice.jpg"]
    files = [*(("photos", (name, encode_image("chelsea"))) for name in names), ("photos", ("cam/notes.txt", b"words"))]
    *responses, failed = start_server().post("api/classify", files=files).json()
    assert [(response["source"], response["result"]["label"]) for response in responses] == [
        (name, "cat") for name in names
    ]
    assert failed["error"].startswith("cam/notes.txt: not an image")


def test_requests_share_decoder_threads(start_server, enrolled_classifier, encode_image, monkeypatch):
    decoder_threads = set()

    def record_thread(load_function):
        def wrapper(*arguments):
            decoder_threads.add(threading.current_thread())
            return load_function(*arguments)

        return wrapper

    for module, name in ((inference_routes, "load_frame"), (enrollment_routes, "load_downscaled_image")):
        monkeypatch.setattr(module, name, record_thread(getattr(module, name)))
    client = start_server()
    files = create_form(dict.fromkeys(["a.jpg", "b.jpg"], encode_image("chelsea")))
    with ThreadPoolExecutor(6) as pool:
        responses = pool.map(lambda path: client.post(path, files=files), ["api/classify", "api/enroll?name=cat"] * 3)
        assert all(response.is_success for response in responses)
    assert len(decoder_threads) == enrolled_classifier.threads == 1


def test_system_files_are_skipped(start_server, encode_image):
    names = [".DS_Store", "cats/._a.jpg", "cats/notes.txt", "cats/.cache/a.jpg", "cats/@eaDir/a.jpg/thumb.jpg"]
    skipped_files = dict.fromkeys(names, b"not an image")
    response = (
        start_server()
        .post("api/enroll?name=cat", files=create_form(skipped_files | {"cats/a.jpg": encode_image("chelsea")}))
        .json()
    )
    assert response == {
        "label": "cat",
        "added": 1,
        "photos": 1,
        "contexts_added": 0,
        "other_labels": [],
        "passed_over": list(skipped_files),
    }


def test_class_names_round_trip_exactly(start_server, classifier, encode_image):
    client = start_server()
    name = "a/../b"
    client.post("api/enroll", params={"name": name}, files=create_form({"a.jpg": encode_image("chelsea")}))
    for new_name in ("007", "猫", "a/b", "<b>", "..", " a+b&c=%20#? ", "two\nlines", "null"):
        assert client.patch("api/classes", params={"name": name}, json={"name": new_name}).status_code == 204
        assert [entry["name"] for entry in client.get("api/classes").json()] == list(classifier.classes) == [new_name]
        name = new_name
    assert client.delete("api/classes", params={"name": name}).status_code == 204
    assert client.get("api/classes").json() == []


def test_image_is_served_until_removed(start_server, enrolled_classifier, load_sample_image):
    client = start_server()
    first_id, second_id = client.get("api/classes").json()[0]["photos"]
    assert compute_mean_difference(client.get(f"api/photos/{first_id}").content, load_sample_image("chelsea", 1)) < 5
    assert client.delete(f"api/photos/{first_id}").status_code == 204
    assert [client.request(method, f"api/photos/{first_id}").status_code for method in ("GET", "DELETE")] == [404, 404]
    assert enrolled_classifier.photo_ids["cat"] == [second_id]


def test_all_stored_data_of_image_is_served(start_server, enrolled_classifier, save_image):
    client = start_server()
    enrolled_classifier.enroll("cat", path := save_image("scene.png"), box=(0.4, 0.4, 0.6, 0.6))
    close_up_id, _, box_id = enrolled_classifier.photo_ids["cat"]
    assert [entry["boxes"] for entry in client.get("api/classes").json()] == [[box_id], []]
    assert client.get(f"api/photos/{box_id}/details").json() == {"source": str(path), "has_context": True}
    context = Image.fromarray(enrolled_classifier.photo_context(box_id))
    assert compute_mean_difference(client.get(f"api/photos/{box_id}/context").content, context) < 2
    assert client.get(f"api/photos/{close_up_id}/details").json() == {"source": "", "has_context": False}
    for path in (f"{close_up_id}/context", "999/context", "999/details"):
        assert client.get(f"api/photos/{path}").status_code == 404


def test_invalid_request_returns_error_and_changes_nothing(start_server, enrolled_classifier, encode_image):
    client = start_server()
    upload = create_form({"a.jpg": encode_image("rocket")})
    json_headers = {"Content-Type": "application/json"}
    for response, expected_fragment in [
        (client.patch("api/classes?name=cat", json={"name": "cup"}), "already has"),
        (client.patch("api/classes?name=cat", json={"name": 7}), "string"),
        (client.patch("api/classes?name=cat", content=rb'{"name": "\ud800"}', headers=json_headers), "valid"),
        (client.delete("api/classes?name=dog"), "no class “dog”"),
        (client.delete("api/classes?name="), "blank"),
        (client.delete(f"api/photos/{10**30}"), "less than"),
        (client.post("api/enroll?name=%20", files=upload), "blank"),
        (client.post("api/enroll?name=cat"), "photos"),
    ]:
        assert response.is_client_error
        assert expected_fragment in response.json()["detail"]
    assert enrolled_classifier.classes == {"cat": 2, "cup": 2}
