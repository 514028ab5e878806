"""From a config to a folder of results. It names no method."""
