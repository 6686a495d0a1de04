"""Test runner adapters: learning which tests failed, and running only those."""
