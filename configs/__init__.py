"""Shipped experiments: one file each, named on the command line by `--config`."""
