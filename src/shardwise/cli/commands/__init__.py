"""A module for each command, whose `command` is a function or a `typer.Typer` of several."""
