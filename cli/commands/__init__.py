"""Every Click command defined in a module here is a command of `taskflow`."""
