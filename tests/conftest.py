import os
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects tests.
def pytest_collection_modifyitems(items):
    """Mark every test that needs the default model as slow, since its assembly takes many seconds."""
    for item in items:
        if "default_bundle" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Redirect the default gallery and the cache, so that no test touches the user's."""
    home = tmp_path_factory.mktemp("home")
    os.environ.pop("TCLDS_MODEL", None)
    os.environ.update(TCLDS_CACHE=str(home / "cache"), TCLDS_GALLERY=str(home / "default.gallery"))


@pytest.fixture(scope="session")
def load_sample_image():
    """Load scikit-image's RGB image `name`. Each `view` above 0 is a seeded crop, rotation and exposure of it."""

    def load(name, view=0):
        image = Image.open(next(Path(skimage.data.__file__).parent.glob(f"{name}.*"))).convert("RGB")
        if view:
            rng = np.random.default_rng(view)
            left, top, right, bottom = rng.uniform(0.03, 0.2, 4) * (image.size * 2)
            image = image.rotate(rng.uniform(-8, 8)).crop((left, top, image.width - right, image.height - bottom))
            exposure = rng.uniform(0.75, 1.1)
            image = image.point(lambda value: value * exposure)
        return image

    return load


@pytest.fixture(scope="session")
def default_bundle(isolated_directories):
    from tclds_rt.bundle.loading import open_bundle

    return open_bundle()


@pytest.fixture(scope="session")
def create_untrained_model():
    """Create an untrained convolutional model, with batch-norm statistics from the reference images."""
    import torch

    from export.reference_images import REFERENCE_IMAGE_DIRECTORY
    from tclds_rt.images.reading import load_image
    from training.config import create_model_config
    from training.model import TCDSNet

    def create(backbone, **changes):
        torch.manual_seed(0)
        model = TCDSNet(create_model_config(backbone, **changes))
        pixels = np.stack(
            [load_image(path, model.config.image_size) for path in sorted(REFERENCE_IMAGE_DIRECTORY.glob("*.jpg"))]
        )
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            model.head.background.copy_(model(torch.from_numpy(pixels)).mean((0, 1)))
        return model.eval()

    return create


@pytest.fixture(scope="session")
def get_bundle(tmp_path_factory, create_untrained_model, default_bundle):
    """Return the bundle of `backbone`, which is exported once for the test run."""
    from export.bundling import export_bundle
    from tclds_rt.bundle.catalogue import MODELS_BY_BACKBONE
    from tclds_rt.bundle.loading import open_bundle

    bundles = {}

    def get_or_export(backbone):
        if backbone in MODELS_BY_BACKBONE:
            return open_bundle(MODELS_BY_BACKBONE[backbone].name)
        if backbone not in bundles:
            bundles[backbone] = export_bundle(
                create_untrained_model(backbone), tmp_path_factory.mktemp(backbone), "datacenter"
            )
        return bundles[backbone]

    return get_or_export


@pytest.fixture(scope="session")
def conv4_bundle(get_bundle):
    return get_bundle("conv4")


@pytest.fixture(scope="session")
def compose_scene(load_sample_image):
    """Paste `objects`, each a sample image's name, a view and a box in pixels, on the RGB image `ground`."""

    def compose(objects, size=(640, 480), ground="grass"):
        scene = load_sample_image(ground).resize(size)
        for name, view, (left, top, right, bottom) in objects:
            scene.paste(load_sample_image(name, view).resize((right - left, bottom - top)), (left, top))
        return np.asarray(scene)

    return compose
