"""The search behind ``goldens shrink``: from a failing case to the smallest case found that fails in the same way.

``shrinker`` runs the simplification passes in ``statements``, ``extents``, ``named_sizes``, ``operands`` and
``arguments``. Each pass offers simpler calls to a ``Search``, which keeps those that still fail.
"""
