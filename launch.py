"""`python launch.py COMMAND` in a clone is `sslkd COMMAND` once installed."""

from sslkd.cli import launch

if __name__ == "__main__":
    launch()
