"""Code that runs inside the project's own test runners. Each session gets a copy of this package.

The project's Python may be as old as 3.8 and may lack batten-invoke, so these modules import only
each other, the standard library and the runner that they hook.
"""
