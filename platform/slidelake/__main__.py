"""Lets `python -m slidelake` run the command line."""

from slidelake.cli.app import main

main()
