"""What `periodiq` runs: the planner that turns due slots into runs."""
