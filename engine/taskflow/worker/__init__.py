"""What `dramatiq` becomes. Read `pipeline.py` for a run's life, and `process.py` for how it is put together."""
