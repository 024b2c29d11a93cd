"""Curves, tables, aggregate scores, the report and the bundle, from run directories. See `python -m plots --help`."""
