"""The `tclds-rt` command. Start-up imports only the requested subcommand and its dependencies."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

if TYPE_CHECKING:
    import typer

# The module and the function of each subcommand.
_COMMANDS = {
    "enroll": ("enroll", "enroll_images"),
    "classify": ("classify", "classify_inputs"),
    "find": ("find", "detect_objects"),
    "classes": ("gallery", "list_classes"),
    "images": ("images", "save_images"),
    "remove": ("gallery", "remove_entries"),
    "rename": ("gallery", "rename_class"),
    "check": ("check", "check_gallery"),
    "evaluate": ("evaluate", "evaluate_gallery"),
    "backup": ("backup", "back_up_gallery"),
    "merge": ("backup", "merge_galleries"),
    "serve": ("serve", "run_server"),
    "build": ("machine", "build_engines"),
    "bench": ("machine", "benchmark_model"),
    "doctor": ("machine", "diagnose_machine"),
}
_GC_THRESHOLD = 200_000  # Imports allocate many objects, but create no garbage.


def make_app(command_names: Iterable[str] = _COMMANDS) -> "typer.Typer":
    """Return the Typer application with the subcommands in `command_names`."""
    import typer

    from tclds_rt.cli.options import StrictCommand

    app = typer.Typer(no_args_is_help=True, add_completion=False)

    @app.callback(invoke_without_command=True)
    def handle_global_options(
        version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    ) -> None:
        """Enroll objects from a few images, and classify or detect them in real time."""
        if version:
            from importlib import metadata

            print(f"tclds-rt {metadata.version('tclds')}")
            raise typer.Exit

    for name in command_names:
        module_name, function_name = _COMMANDS[name]
        module = importlib.import_module(f"{__name__}.{module_name}")
        app.command(name, cls=StrictCommand)(getattr(module, function_name))
    return app


def main() -> None:
    """Run the subcommand in `sys.argv`, and exit the process."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing needs cleanup until the subcommand runs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # OpenBLAS threads are unused here, and spin at start-up.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # Plugin discovery reads every installed package.
    gc.set_threshold(_GC_THRESHOLD)
    from tclds_rt.cli.streams import reserve_stdout_for_results
    from tclds_rt.terminal import run_app

    reserve_stdout_for_results()
    try:
        run_app(make_app(_COMMANDS.keys() & sys.argv[1:2] or _COMMANDS))
    except SystemExit as exit_request:
        # The subcommand has closed its resources. Interpreter shutdown would add 10% to a short run, and a thread that
        # is blocked in OpenCV, such as that of a hung camera or a request, would delay or abort it.
        if isinstance(exit_request.code, int):
            with suppress(OSError):  # The error was reported when the line was printed.
                sys.stdout.flush()
            os._exit(exit_request.code)
        raise
