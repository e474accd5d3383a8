"""Benchmarks: their data and prompts, how replies are marked, and what the marks add up to."""
