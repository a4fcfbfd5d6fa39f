"""Passes over the program of an optimizer's update."""
