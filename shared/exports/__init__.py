"""Files of tasks that users ask for."""
