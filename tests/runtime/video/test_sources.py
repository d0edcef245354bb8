from unittest import mock

import cv2
import numpy as np
import pytest

from tclds_rt import Camera, TcldsError
from tclds_rt.video.groups import CameraGroup
from tclds_rt.video.sources import has_gstreamer, parse_source
from tests.runtime.video.network_camera import PASSWORD
from tests.runtime.video.servers import run_with_system_opencv

GSTREAMER_PROGRAM = """
from tclds_rt import Camera
with Camera("videotestsrc is-live=true pattern=red ! video/x-raw,format=BGRx,width=64,height=48") as camera:
    print(camera.is_live, camera.read(30).frame[0, 0].tolist(), camera.read(30).frame.shape)
"""


@pytest.mark.parametrize(
    "template",
    [
        "rtsp://admin:{}@cam/live",
        "RTSP://admin:a@{}@cam/live",
        "rtsp://admin:{}/#?@cam/live",
        "rtsp://admin:a {}@cam/live",
        "http://cam/video.cgi?user=admin&pwd={}",
        "http://cam/video.cgi?user=admin&pwd=a@{}",
        "rtsp://cam/user=admin_password={}_channel=1",
        "rtspsrc location=rtsp://cam user-pw={} ! decodebin",
    ],
)
def test_source_name_omits_password(template):
    source = parse_source(template.format(PASSWORD))
    assert PASSWORD in source.address
    assert PASSWORD not in f"{source} {source.create_open_error()}"


@pytest.mark.parametrize(
    "template",
    [
        "admin:{}@cam/live",
        "admin:{}@192.168.1.9:554",
        "admin:a@{}@cam/live",
        "admin:{} a@cam/live",
        "admin:{}/#?@cam/live",
        "admin:{}://a@cam/live",
        "admin:{}!@cam/live",
        "//admin:{}@cam/live",
        "rtsp:/admin:{}@cam/live",
        "rtsp//admin:{}@cam/live",
        "rtps://admin:a {}@cam/live",
        "cam/video.cgi?user=admin&pwd={}",
        "cam/video.cgi?user=admin&pwd=a@{}",
        "cam:554/user=admin_password={}_channel=1",
        "rtspsrc location=rtsp://cam user-pw={}",
    ],
)
def test_invalid_source_error_omits_password(template):
    with pytest.raises(TcldsError, match="is not a camera") as raised:
        parse_source(template.format(PASSWORD))
    assert PASSWORD not in f"{raised.value} {raised.value!r}"


@pytest.mark.parametrize("sources", [[np.full((48, 64, 3), 123)], np.full((48, 64, 3), 123), b"123" * 9, [None]])
def test_source_of_wrong_type_is_reported_by_type(sources):
    with pytest.raises(TcldsError, match=r"not (ndarray|bytes|NoneType)") as raised:
        CameraGroup(sources)
    assert "123" not in str(raised.value)


@pytest.mark.slow
def test_invalid_url_error_omits_password(classifier):
    for function in (classifier.classify, Camera):
        with pytest.raises(TcldsError, match="rtps://cam/live") as raised:
            function(f"rtps://admin:{PASSWORD}@cam/live")
        assert PASSWORD not in str(raised.value)


@pytest.mark.skipif(has_gstreamer(), reason="needs pip's OpenCV")
def test_csi_camera_reports_missing_gstreamer():
    with pytest.raises(TcldsError, match="csi://0 needs an OpenCV with GStreamer"):
        Camera("csi://0")


@pytest.mark.slow
def test_gstreamer_pipeline_opens_with_system_opencv():
    process = run_with_system_opencv(GSTREAMER_PROGRAM, capture_output=True, text=True)
    assert process.stdout.splitlines()[-1:] == ["True [0, 0, 255] (48, 64, 3)"], process.stderr


@pytest.mark.parametrize("source", [0, "/dev/video0"])
def test_usb_camera_uses_v4l2_at_vga(source):
    with mock.patch.object(cv2, "VideoCapture") as capture_class:
        capture = parse_source(source).open_capture()
    assert capture_class.call_args.args[1] == cv2.CAP_V4L2
    capture.set.assert_has_calls([mock.call(cv2.CAP_PROP_FRAME_WIDTH, 640), mock.call(cv2.CAP_PROP_FRAME_HEIGHT, 480)])
