import cv2
import numpy as np

from tclds_rt.video.keyframes import KeyframeSelector


def test_keyframes_are_sharp_and_distinct(load_sample_image):
    images = [np.asarray(load_sample_image(name).resize((320, 240))) for name in ("chelsea", "coffee", "rocket")]
    frames = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in images]
    selector = KeyframeSelector()
    for frame in frames:
        for kernel_size in (15, 9, 1, 1, 1, 9):
            selector.add_frame(cv2.blur(frame, (kernel_size, kernel_size)))
        selector.add_frame(np.zeros_like(frame))
    selected = sorted(keyframe.to_rgb().tobytes() for keyframe in selector.select_keyframes())
    assert selected == sorted(image.tobytes() for image in images)
