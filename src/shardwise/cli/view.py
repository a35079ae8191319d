"""`shardwise view`"""

import sys
import threading
import webbrowser
from contextlib import suppress
from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.options import SourceOptions, parse_storage_options
from shardwise.cli.output import say
from shardwise.text import text_table


def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help="An image, a plate or an array.")],
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Where to listen; 0.0.0.0 lets others connect.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="The port; 0 takes any free one.")] = 0,
    token: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The secret in the URLs; by default random.")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the URLs.")] = False,
    source_options: SourceOptions = None,
) -> None:
    """Show a dataset in the browser, and serve it to other viewers.

    It serves until you press Ctrl-C.
    """
    options = parse_storage_options(source_options)
    server = sw.serve(path, host=host, port=port, token=token, storage_options=options)
    with server, suppress(KeyboardInterrupt):
        urls = {"Viewer": server.viewer_url, "As stored": server.url, "As Zarr v2": server.v2_url}
        say(f"{text_table(list(urls.items()))}\nPress Ctrl-C to stop.")
        sys.stdout.flush()
        if not no_browser:
            webbrowser.open(server.viewer_url)
        threading.Event().wait()
