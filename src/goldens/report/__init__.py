"""Renders results for people and for CI systems: as terminal text, and as HTML, JUnit, Markdown or CSV files.

table.py turns a run or a diff into one ``Table``, which terminal.py and files.py then render. advice.py and
divergence.py add findings to that table, and runs/causes/ the likely causes.
The other modules render the output of `history` and `adopt`.
"""
