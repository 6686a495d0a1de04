"""Guards against unauthorised CI runs, and mutation tests for a project's own guards."""
