"""What `dramatiq` runs: the consumer, the sweeper and the built-in jobs."""
