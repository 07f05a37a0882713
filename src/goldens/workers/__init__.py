"""Worker processes, which run the cases, so that a crashing kernel never ends the command.

A ``fork_server`` imports torch once, and forks the workers. ``process`` is one worker as the command sees it, and
``main`` is the code inside the server and the workers. A ``slot`` replaces its worker after a crash, and works out
which case caused the crash. A ``pool`` spreads batches of tasks over slots, on this machine or on a Ray ``cluster``.
``clients`` serve commands that send one task at a time.
"""
