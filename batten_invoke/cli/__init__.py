"""The command line, with no dependency on Invoke: each task, its parser, and the console script."""
