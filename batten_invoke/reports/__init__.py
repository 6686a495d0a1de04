"""The data behind `status`, `stats`, `logs` and `prune`. Nothing here prints."""
