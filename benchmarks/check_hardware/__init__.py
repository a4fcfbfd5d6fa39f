"""Checks numbers, memory and speed on the GPUs or TPUs present, and writes a report."""
