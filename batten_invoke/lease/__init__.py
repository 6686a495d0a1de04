"""The lease: the exclusive right to run landing gates and to move trunk."""
