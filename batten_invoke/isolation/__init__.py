"""Running a gate in its submitter's environment, on the checkout's code."""
