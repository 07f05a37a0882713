"""The work of the commands, with one module for each command.

cli/commands/ and api.py call these modules. A workflow returns data and prints nothing. No workflow imports another:
the code that they share is in engine/.
"""
