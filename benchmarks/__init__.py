"""Speed beside peers, and a soak under random faults. Each starts its own servers on loopback."""
