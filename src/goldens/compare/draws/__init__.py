"""Judge the results of random ops, for the ``random`` rule. docs/verdicts.md describes what is checked.

A *draw* is one random number that an op makes. The modules here, each of which uses the next:

- judging.py reads the draws from the results of several calls, checks their range, and builds the verdict.
- significance.py tests their distribution and their independence.
- distributions.py turns each draw into a uniform number, on which those tests work.
- special.py has the special functions for that.
"""
