"""Arithmetic about a run that has not started: parameters, memory, time, disk, and what would fit."""
