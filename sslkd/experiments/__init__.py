"""Measurements over many configs: the benchmark and sweeps."""
