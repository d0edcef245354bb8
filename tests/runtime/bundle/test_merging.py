import numpy as np
import onnx
import pytest

from tclds_rt.backends.onnx_runtime.sessions import create_cpu_session, run_backbone
from tclds_rt.bundle.catalogue import DEFAULT
from tclds_rt.bundle.graphs.fusion import fuse_attention
from tclds_rt.bundle.graphs.merging import merge_tokens
from tclds_rt.images.reading import load_image

pytestmark = pytest.mark.slow


def test_token_merging_preserves_region_and_patch_descriptors(load_sample_image, default_bundle):
    # An object in one corner exposes a window that attends to the wrong tokens.
    scene = load_sample_image("brick").resize((448, 448))
    scene.paste(load_sample_image("chelsea").resize((200, 200)), (248, 0))
    images = [load_image(image, 224) for image in (scene, load_sample_image("coffee"), np.zeros((9, 9), np.uint8))]
    non_blank = slice(2)
    fused = fuse_attention(onnx.load_from_string(default_bundle.read("backbone.onnx")))
    actual, expected = (
        run_backbone(create_cpu_session(model.SerializeToString()), images)
        for model in (merge_tokens(fused, DEFAULT.merge_schedule), fused)
    )

    region_count = len(default_bundle.manifest.regions)
    region_cosines = (actual * expected)[:, :region_count].sum(-1)
    assert region_cosines.min() > 0.95
    assert region_cosines[non_blank].mean() < 0.9999  # Tokens were in fact merged.

    patch_width = default_bundle.manifest.patches.width
    actual_patches = actual[non_blank, region_count:].reshape(-1, patch_width)
    expected_patches = expected[non_blank, region_count:].reshape(-1, patch_width)
    norms = np.linalg.norm(actual_patches, axis=-1) * np.linalg.norm(expected_patches, axis=-1)
    assert np.quantile((actual_patches * expected_patches).sum(-1) / norms, 0.02) > 0.8
