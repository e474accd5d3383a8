"""Keeps a run going, here or on Slurm: its processes, why they ended, and what to do about it."""
