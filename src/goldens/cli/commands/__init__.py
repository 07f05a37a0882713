"""One function for each command. It calls the command's workflow, prints the result, and returns the exit status.

Each function takes ``args``, the command line as parser.py parsed it. The function's name is the command's name. Its
docstring is the text of `goldens COMMAND --help`, and the first line also appears in `goldens --help`. So write the
docstrings for users, and keep the first line within 66 characters.

The workflows are imported inside the functions, so that the commands that only read files start at once.
"""
