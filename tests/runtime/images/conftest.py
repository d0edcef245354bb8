import pytest


@pytest.fixture(scope="module")
def cat_image(load_sample_image):
    return load_sample_image("chelsea")


@pytest.fixture
def create_image_tree(tmp_path):
    """A function that creates space-separated `directories`, each with one empty image file, and returns the root."""

    def create_tree(directories):
        for directory in directories.split():
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            (tmp_path / directory / "1.jpg").touch()
        return tmp_path

    return create_tree
