import pytest
import torch

from tclds_rt import TcldsError
from training.checkpoint import load_checkpoint, save_checkpoint


class FileCreatingPickle:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoint_restores_config_and_weights(create_untrained_model, tmp_path):
    model = create_untrained_model("conv4", keep=0.3, image_size=48)
    save_checkpoint(model, tmp_path / "model.ckpt")
    loaded = load_checkpoint(tmp_path / "model.ckpt")
    pixels = torch.randint(0, 255, (2, 48, 48, 3))
    assert loaded.config == model.config
    torch.testing.assert_close(loaded(pixels), model(pixels))


def test_pickle_is_rejected_without_unpickling(tmp_path):
    torch.save(FileCreatingPickle(tmp_path / "marker"), tmp_path / "model.ckpt")
    with pytest.raises(TcldsError, match="not a tclds checkpoint"):
        load_checkpoint(tmp_path / "model.ckpt")
    assert not (tmp_path / "marker").exists()
