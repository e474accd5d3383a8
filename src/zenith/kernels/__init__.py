"""The arithmetic: a plain version of each operation beside its fast one."""
