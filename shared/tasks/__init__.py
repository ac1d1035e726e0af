"""Tasks, and who may see them."""
