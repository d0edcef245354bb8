"""The `serve` subcommand."""

import tempfile
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from tclds_rt.cli import options
from tclds_rt.cli.model_options import ModelOptions, add_model_options
from tclds_rt.errors import TcldsError
from tclds_rt.terminal import print_message

_BYTES_PER_MB = 10**6


@add_model_options
def run_server(
    model_options: ModelOptions,
    source: options.CameraSource = None,
    roi: options.Roi = None,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 accepts other devices.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The TCP port. 0 selects a free port.")] = 8000,
    token: Annotated[
        str | None,
        typer.Option(envvar="TCLDS_TOKEN", help="The access token. Default: a generated token, stored for this user."),
    ] = None,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Allow every user of this machine. Requires a loopback address.")
    ] = False,
    max_upload: Annotated[int, typer.Option(min=1, metavar="MB", help="The maximum size of one upload.")] = 256,
    threshold: options.Threshold = None,
    gallery: options.GalleryFile = None,
) -> None:
    """Serve a web page and a JSON API for enrollment and inference."""
    if roi is not None and source is None:
        raise typer.BadParameter("--roi is a region of the camera frame, so it requires --camera")
    if no_token and token is not None:
        raise typer.BadParameter("--no-token cannot be combined with --token or $TCLDS_TOKEN")
    from tclds_rt.web import server, tokens  # Imported first, so that a missing extra is reported before slow work.

    with ExitStack() as stack:
        # A private temporary directory also removes an upload that the exit interrupts.
        tempfile.tempdir = stack.enter_context(tempfile.TemporaryDirectory(prefix="tclds-", ignore_cleanup_errors=True))
        stack.callback(setattr, tempfile, "tempdir", None)
        listener = stack.enter_context(server.create_listener(host, port))
        access_token = tokens.resolve_token(listener.getsockname()[0], token, required=not no_token)

        from tclds_rt.web.app import create_app
        from tclds_rt.web.shared_camera import SharedCamera

        camera = None if source is None else stack.enter_context(closing(SharedCamera(source)))
        classifier = stack.enter_context(model_options.open_classifier(gallery, threshold, warm_up=True))
        max_upload_bytes = max_upload * _BYTES_PER_MB
        app = create_app(classifier, gallery, camera, roi=roi, token=access_token, max_upload_bytes=max_upload_bytes)
        server_thread = stack.enter_context(server.serve_in_background(app, listener))
        # A user's own token may protect other services, so it is not logged. Browsers do not send the URL fragment.
        fragment = f"#token={access_token}" if access_token != token else ""
        for url in server.get_server_urls(listener):
            print(url + fragment, flush=True)
        print_message("Open the link in a browser. Ctrl-C stops the server.")
        server_thread.join()
        raise TcldsError("the server stopped unexpectedly")
