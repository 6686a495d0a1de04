"""What `inv init` detects and writes, and what `inv doctor` checks."""
