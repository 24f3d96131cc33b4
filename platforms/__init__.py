"""Building and testing for other systems, from x86-64 Linux."""
