"""Runs and diffs rendered for people and CI systems."""
