"""Simulated recordings of an object in front of a fixed camera, with sensor noise and exposure drift."""

import cv2
import numpy as np

FRAME_SIZE = (320, 240)


def create_plain_scene(level=150):
    """Return a wall with a vignette, whose contrast is too high for a blank frame."""
    y, x = np.mgrid[-1 : 1 : FRAME_SIZE[1] * 1j, -1 : 1 : FRAME_SIZE[0] * 1j]
    return (level * (1 - 0.05 * (x**2 + y**2))[..., None] * (1, 0.97, 0.92)).astype(np.uint8)


def paste_object(scene, texture, center_x=0.5, angle=0, size=0.5):
    """Return `scene` with `texture` at the normalized `center_x`, rotated by `angle`, `size` of the frame high."""
    height = round(size * FRAME_SIZE[1])
    width = round(0.8 * height)
    transform = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1)
    transform[:, 2] += (center_x * FRAME_SIZE[0] - width / 2, (FRAME_SIZE[1] - height) / 2)
    texture = cv2.resize(np.asarray(texture), (width, height), interpolation=cv2.INTER_AREA)
    return cv2.warpAffine(texture, transform, FRAME_SIZE, scene.copy(), borderMode=cv2.BORDER_TRANSPARENT)


def add_camera_effects(frames, noise=3, drift=0.2):
    """Return `frames` with Gaussian noise of the deviation `noise`, and a gain that falls by `drift` in total."""
    height, width, _ = frames[0].shape
    noise_rows = noise * np.random.default_rng(0).standard_normal((len(frames) + height, width, 3), "f")
    gains = np.linspace(1 + drift / 2, 1 - drift / 2, len(frames))
    return [
        cv2.addWeighted(frame, gain, noise_rows[index : index + height], 1, 0, dtype=cv2.CV_8U)
        for index, (frame, gain) in enumerate(zip(frames, gains, strict=True))
    ]
