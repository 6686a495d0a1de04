"""The merge queue: the client, the driver, and the records between them."""
