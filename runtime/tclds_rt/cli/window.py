"""Shows annotated frames in a window. It uses Tk, because the headless OpenCV package has no GUI."""

import math
import time

from PIL import Image

from tclds_rt.errors import TcldsError

MAX_WINDOW_SIZE = 960  # In pixels.
_KEY_POLL_SECONDS = 0.02
_CLOSE_KEYS = ("q", "Q", "Escape")


class Window:
    """A grid of `tile_count` tiles, one for each camera. Q, Escape or the close button sets `is_closed`."""

    def __init__(self, tile_count: int = 1) -> None:
        try:
            import tkinter
        except ImportError as error:
            raise TcldsError("--show requires Tk: install the system package python3-tk") from error
        try:
            self._root = tkinter.Tk()
        except tkinter.TclError as error:
            raise TcldsError(f"--show requires a display ({error}): use `tclds-rt serve` and a browser") from error
        self.is_closed = False
        self._root.title("tclds")
        self._key_pressed = tkinter.BooleanVar(self._root)
        self._column_count = math.ceil(math.sqrt(tile_count))
        self._tiles = [tkinter.Label(self._root, borderwidth=0) for _ in range(tile_count)]
        for index, tile in enumerate(self._tiles):
            tile.grid(row=index // self._column_count, column=index % self._column_count)
        self._tile_indices: dict[str, int] = {}
        self._displayed_images: dict[int, object] = {}  # Tk holds no reference to the images that it displays.
        self._root.bind("<Key>", lambda event: self._handle_key(should_close=event.keysym in _CLOSE_KEYS))
        self._root.protocol("WM_DELETE_WINDOW", lambda: self._handle_key(should_close=True))

    def show_image(self, image: Image.Image, source: str, wait_for_key: bool) -> None:
        """Show `image` in the tile of `source`. If `wait_for_key` is true, block until a key is pressed."""
        from PIL import ImageTk

        index = self._tile_indices.setdefault(source, len(self._tile_indices)) if self._column_count > 1 else 0
        image.thumbnail((MAX_WINDOW_SIZE // self._column_count,) * 2)
        self._displayed_images[index] = tk_image = ImageTk.PhotoImage(image, master=self._root)
        self._tiles[index].configure(image=tk_image)
        self._key_pressed.set(False)
        self._root.update()
        while wait_for_key and not self._key_pressed.get():
            time.sleep(_KEY_POLL_SECONDS)  # Ctrl-C cannot interrupt Tk's `wait_variable`.
            self._root.update()

    def close(self) -> None:
        self._root.destroy()

    def _handle_key(self, should_close: bool) -> None:
        self.is_closed |= should_close
        self._key_pressed.set(True)
