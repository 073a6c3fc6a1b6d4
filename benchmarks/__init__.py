"""Times the operators beside their peers and the hardware's limits. Run `python -m benchmarks --help`."""
