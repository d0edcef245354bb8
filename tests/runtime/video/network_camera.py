"""Simulates a network camera on loopback. Run it with Debian's Python: PROTOCOL PORT IMAGE WIDTH HEIGHT.

It pans over the image at 30 frames per second. The top rows of each frame encode the time in milliseconds as stripes.
"""

import contextlib
import itertools
import subprocess
import sys
import threading
import time

import cv2
import numpy as np

FRAME_RATE = 30  # Frames per second.
USER = "admin"
PASSWORD = "hunter2secret"
_TIMESTAMP_BITS = 20
_TIMESTAMP_ROWS = 16
_PAN_PIXELS = 120
_PAN_STEP_PIXELS = 4
_LUMA_BLACK = 16
_LUMA_RANGE = 219


def measure_frame_age(frame):
    """Return the seconds since the server rendered the BGR `frame`."""
    columns = ((np.arange(_TIMESTAMP_BITS) + 0.5) * frame.shape[1] / _TIMESTAMP_BITS).astype(int)
    timestamp_ms = int((frame[_TIMESTAMP_ROWS // 2, columns, 1] > 127) @ (1 << np.arange(_TIMESTAMP_BITS)))
    return (int(time.time() * 1000) - timestamp_ms) % (1 << _TIMESTAMP_BITS) / 1000


def generate_frames(image_path, width, height):
    """Yield I420 frames of `width` x `height` pixels from `image_path`, in real time and without end."""
    image = cv2.resize(cv2.imread(image_path), (width + _PAN_PIXELS, height))
    frames = [
        cv2.cvtColor(image[:, left : left + width], cv2.COLOR_BGR2YUV_I420)
        for left in range(0, _PAN_PIXELS, _PAN_STEP_PIXELS)
    ]
    bit_indices = np.arange(width) * _TIMESTAMP_BITS // width
    due_time = time.monotonic()
    for frame in itertools.cycle(frames + frames[::-1]):
        due_time = max(due_time + 1 / FRAME_RATE, time.monotonic())
        time.sleep(max(0, due_time - time.monotonic()))
        frame[:_TIMESTAMP_ROWS] = _LUMA_BLACK + _LUMA_RANGE * (int(time.time() * 1000) >> bit_indices & 1)
        yield frame.tobytes()


def serve_mjpeg(port, image_path, width, height):
    command = (
        f"ffmpeg -loglevel quiet -probesize 32 -fflags nobuffer -f rawvideo -pix_fmt yuv420p -s {width}x{height} "
        f"-r {FRAME_RATE} -i - -threads 1 -color_range 2 -q:v 6 -flush_packets 1 -f mpjpeg -listen 1 "
        f"-content_type multipart/x-mixed-replace;boundary=ffmpeg http://127.0.0.1:{port}/live"
    )
    while True:  # FFmpeg exits after serving one client.
        with contextlib.suppress(BrokenPipeError), subprocess.Popen(command.split(), stdin=subprocess.PIPE) as ffmpeg:
            ffmpeg.stdin.writelines(generate_frames(image_path, width, height))


def serve_rtsp(port, image_path, width, height):
    import gi

    gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
    from gi.repository import GLib, Gst, GstRtspServer

    has_pushed = threading.Event()

    def push_frames(source):
        for frame in generate_frames(image_path, width, height):
            if source.emit("push-buffer", Gst.Buffer.new_wrapped(frame)) != Gst.FlowReturn.OK and has_pushed.is_set():
                return
            has_pushed.set()

    def start_pushing(_, media):
        has_pushed.clear()
        threading.Thread(target=push_frames, args=[media.get_element().get_by_name("source")], daemon=True).start()

    Gst.init(None)
    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(
        "appsrc name=source is-live=true do-timestamp=true format=time max-buffers=1 leaky-type=downstream "
        f"caps=video/x-raw,format=I420,width={width},height={height},framerate={FRAME_RATE}/1 ! "
        "x264enc tune=zerolatency speed-preset=ultrafast threads=1 key-int-max=30 bitrate=4000 ! "
        "rtph264pay name=pay0 config-interval=-1"
    )
    factory.connect("media-configure", start_pushing)
    factory.add_role_from_structure(
        Gst.Structure.new_from_string("viewer, media.factory.access=true, media.factory.construct=true")
    )
    token = GstRtspServer.RTSPToken()
    token.set_string("media.factory.role", "viewer")
    auth = GstRtspServer.RTSPAuth()
    auth.add_basic(GstRtspServer.RTSPAuth.make_basic(USER, PASSWORD), token)
    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=str(port))
    server.set_auth(auth)
    server.get_mount_points().add_factory("/live", factory)
    server.attach(None)
    GLib.MainLoop().run()


if __name__ == "__main__":
    protocol, port, image_path, width, height = sys.argv[1:]
    {"http": serve_mjpeg, "rtsp": serve_rtsp}[protocol](int(port), image_path, int(width), int(height))
