"""The gate: the runner interface, receipts and test runner integration."""
