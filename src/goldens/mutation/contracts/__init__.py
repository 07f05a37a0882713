"""Keeping changed calls valid when the CPU cannot tell: by the case's contract, or by caution if it has none.

A reference function survives many calls that no kernel takes, such as a length beyond its block table. ``validity``
says whether a changed call may be used, and both ``generate`` and ``shrink`` ask it about every call.

With a contract, ``check`` compares arguments with it, ``sizes`` chooses new sizes, and ``integers`` and ``data`` fill
the arguments. ``resizing`` puts those together as a call. Without one, ``safety`` says what may still change.
"""
