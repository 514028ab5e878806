"""Each method, from extracted samples to an `Estimate`."""
