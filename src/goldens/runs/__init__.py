"""Run files, which hold the results of ``replay``: writing and reading them, grouping failures, diffs and trends.

A run file has one JSON object on each line: a header, then the results, then a footer. ``goldens.model.results``
defines these lines.
"""
