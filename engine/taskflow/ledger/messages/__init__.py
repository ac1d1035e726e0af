"""Redis, which tells workers what is next. It holds nothing that the ledger lacks."""
