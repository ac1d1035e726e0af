"""Arguments, results and the values of steps, stored so that they come back as they were given."""
