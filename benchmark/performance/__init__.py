"""Benchmarks of speed, time to a score and feature costs, and stress tests. Linux only."""
