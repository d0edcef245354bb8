"""Classification under realistic enrollment conditions: biased backgrounds, textures, colors and directions."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from tclds_rt import Classifier

CLASS_BACKGROUNDS = {"chelsea": "brick", "coffee": "grass", "astronaut": "page"}
CENTER_BOX = (190, 130, 450, 350)
with_small_and_fast = pytest.mark.parametrize("classifier", ["small", "fast"], indirect=True)
SUPPORT_BOXES = [(170, 120, 430, 340), CENTER_BOX, (220, 140, 480, 360)]


@pytest.fixture
def classifier(tmp_path, default_bundle, request):
    with Classifier(tmp_path / "gallery", getattr(request, "param", None), backend="cpu") as classifier:
        yield classifier


@pytest.fixture(scope="module")
def compose_support(compose_scene):
    return lambda name, ground: [
        compose_scene([(name, view, box)], ground=ground) for view, box in enumerate(SUPPORT_BOXES, 1)
    ]


@with_small_and_fast
def test_label_follows_object_not_background(classifier, compose_scene, compose_support):
    classifier.enroll_classes(
        {name: compose_support(name, background) for name, background in CLASS_BACKGROUNDS.items()}, "rgb"
    )
    for name in CLASS_BACKGROUNDS:
        for ground in {*CLASS_BACKGROUNDS.values(), "gravel"}:
            assert classifier.classify(compose_scene([(name, 7, CENTER_BOX)], ground=ground), "rgb").label == name
    assert [
        classifier.classify(compose_scene([], ground=background), "rgb").label
        for background in CLASS_BACKGROUNDS.values()
    ] == [None] * 3


def test_check_reports_background_unique_to_one_class(classifier, compose_scene, compose_support):
    backgrounds = CLASS_BACKGROUNDS | {"coffee": "brick"}
    classifier.enroll_classes(
        {name: compose_support(name, background) for name, background in backgrounds.items()}, "rgb"
    )

    def list_biased_classes():
        return [row.label for row in classifier.check().classes if "background" in row.advice]

    assert list_biased_classes() == ["astronaut"]
    classifier.enroll_background(compose_scene([], ground="page"), "rgb")
    assert list_biased_classes() == []


@with_small_and_fast
def test_enrolled_texture_is_not_empty(classifier, load_sample_image):
    names = ["brick", "grass", "gravel"]
    classifier.enroll_classes({name: [load_sample_image(name, view) for view in (1, 2, 3)] for name in names})
    assert [classifier.classify(load_sample_image(name, 7)).label for name in names] == names


@with_small_and_fast
def test_empty_view_differs_from_unknown_object(classifier, compose_scene, compose_support):
    classifier.enroll("cat", compose_support("chelsea", "brick"), "rgb")
    empty = compose_scene([], ground="brick")
    assert classifier.classify(empty, "rgb").label is None
    classifier.enroll_background(empty, "rgb")
    objects = [("chelsea", 7, CENTER_BOX), *((name, 7, CENTER_BOX) for name in ("rocket", "coins", "moon", "grass"))]
    results = classifier.classify_batch(
        [empty // 10 * 9, *(compose_scene([foreground], ground="brick") for foreground in objects)], "rgb"
    )
    assert [(result.label, result.empty) for result in results] == [(None, True), ("cat", False), *[(None, False)] * 4]


def test_box_and_heat_map_cover_object(classifier, compose_scene, compose_support):
    classifier.enroll_classes({name: compose_support(name, "brick") for name in CLASS_BACKGROUNDS}, "rgb")
    result = classifier.classify(compose_scene([("coffee", 7, (360, 240, 600, 440))], ground="brick"), "rgb")
    np.testing.assert_allclose(result.box, (360 / 640, 0.5, 600 / 640, 440 / 480), atol=0.08)
    heat_map = result.heat_map(640, 480)
    assert heat_map[240:440, 360:600].sum() > 0.8 * heat_map.sum()


def test_color_separates_classes(classifier, load_sample_image):
    def render_colored(color, view):
        scene = load_sample_image("gravel", view).resize((640, 480))
        foreground = ImageOps.colorize(load_sample_image("coffee", view).convert("L"), "black", "white", color)
        scene.paste(foreground.resize((360, 300)), (140, 90))
        return scene

    colors = ["red", "yellow", "blue"]
    classifier.enroll_classes({color: [render_colored(color, view) for view in (1, 2, 3)] for color in colors})
    assert [classifier.classify(render_colored(color, 7)).label for color in [*colors, "green"]] == [*colors, None]


def test_direction_separates_classes(classifier, load_sample_image):
    def render_arrow(angle, view):
        face = Image.new("RGB", (260, 260), "white")
        outline = [(30, 130), (120, 50), (120, 100), (230, 100), (230, 160), (120, 160), (120, 210)]
        ImageDraw.Draw(face).polygon(outline, fill="navy")
        scene = load_sample_image("brick", view).resize((640, 480))
        scene.paste(face.rotate(angle + 2 * view - 8, fillcolor="white"), (160 + 10 * view, 100))
        return scene

    angles = {"left": 0, "down": 90, "right": 180}
    classifier.enroll_classes(
        {name: [render_arrow(angle, view) for view in (1, 4, 6)] for name, angle in angles.items()}
    )
    assert [classifier.classify(render_arrow(angle, 3)).label for angle in angles.values()] == list(angles)


def test_selection_covers_whole_texture(classifier, load_sample_image):
    surfaces = ["brick", "grass", "gravel"]
    classifier.enroll_classes({name: [load_sample_image(name, view) for view in (1, 2, 3)] for name in surfaces})
    assert [classifier.classify(load_sample_image(name, 7)).label for name in surfaces] == surfaces
    assert classifier.selection(classifier.photo_ids["grass"][0]).mean() > 0.5
