"""The side of a landing that runs in the caller's process: submitting, waiting and withdrawing."""
