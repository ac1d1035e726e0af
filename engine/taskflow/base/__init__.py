"""What every layer may use. Nothing here knows of settings or of a database."""
