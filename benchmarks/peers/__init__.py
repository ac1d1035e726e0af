"""The same jobs on other queues. Each module is what its own worker command imports."""
