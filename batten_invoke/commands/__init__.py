"""One module per command. Each calls the layers below and renders text or JSON."""
