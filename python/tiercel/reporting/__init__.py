"""Puts the engine's events into words."""
