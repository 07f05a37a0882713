"""Groups the failures of a run by their likely causes, from the run file alone. docs/causes.md describes the method.

- outcomes.py reduces a result to what is needed here, and says how a failure looks.
- conditions.py lists the properties that may set cases apart, such as the value of `dim`.
- features.py turns a property into conditions, such as "`dim` is negative".
- rules.py finds the few combinations of conditions that predict failure better than chance would.
- patterns.py recognises wrong results with the same pattern of errors.
- nesting.py finds the modules of a model that fail because a module inside them does.
- grouping.py divides the failures of one mode into groups, and sentences.py describes a group.
- finding.py joins the modes, and is the entry point.
"""
