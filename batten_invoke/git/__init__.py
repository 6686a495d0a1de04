"""Git: the command line, remotes, trunk, rebasing and fast-forwards."""
