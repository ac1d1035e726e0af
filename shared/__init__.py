"""What every process shares: settings, data, the queue and the schedule."""
