"""The pure planner: which candidates to test, and what the results prove."""
