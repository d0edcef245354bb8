"""Declares the options that several subcommands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tclds_rt.errors import TcldsError, redact_urls
from tclds_rt.images.boxes import Box, validate_box

_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it, and newer releases vendor Click.
_NON_REPEATABLE_OPTIONS = ("--camera", "--class", "--roi", "--line")


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued camera, class, ROI or line, because Typer would silently keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))
        option_names = [name for parameter in parameters if not parameter.multiple for name in parameter.opts]
        for name in _NON_REPEATABLE_OPTIONS:
            if option_names.count(name) > 1:
                ctx.fail(f"{name} was given more than once: run one command for each value")
        try:
            return super().parse_args(ctx, args)
        except _UsageError as error:  # It quotes the arguments, and one may be a camera's address.
            error.message = redact_urls(error.message)
            raise


def create_coordinates_parser(convert: Callable[[list[str]], Any]) -> Callable[[str], Any]:
    """Return a Typer parser that splits its text at commas and passes the values to `convert`."""

    def parse_coordinates(text: str) -> Any:
        try:
            return convert(text.split(","))
        except TcldsError as error:
            raise typer.BadParameter(str(error)) from error

    return parse_coordinates


GalleryFile = Annotated[
    Path | None, typer.Option(help="The gallery file. Default: $TCLDS_GALLERY, or a file in the user's data directory.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]
_CAMERA_HELP = "A camera: its index, /dev/video0, csi://0, an RTSP or HTTP URL, or a GStreamer pipeline."
CameraSource = Annotated[str | None, typer.Option("--camera", help=_CAMERA_HELP)]
CameraSources = Annotated[
    list[str] | None, typer.Option("--camera", help=f"{_CAMERA_HELP} Repeat the option for several cameras.")
]
Roi = Annotated[
    Box | None,
    typer.Option(
        parser=create_coordinates_parser(validate_box),
        metavar="L,T,R,B",
        help="The region of interest: left, top, right and bottom, in pixels or as fractions of the frame.",
    ),
]
InputPaths = Annotated[list[str] | None, typer.Argument(help="Images, videos, directories or glob patterns.")]
Show = Annotated[bool, typer.Option("--show", help="Show each result in a window. Press Q to close it.")]
SaveVideo = Annotated[Path | None, typer.Option(help="Write the annotated video to this .mp4 or .avi file.")]
Threshold = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="The minimum confidence of a label. Default: the gallery's threshold, or 0.5."),
]
