"""The cap on concurrent test runs."""
