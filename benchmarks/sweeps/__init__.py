"""Times every family along one size at a time, to find cliffs and to check how time and memory grow."""
