"""The settings that all methods share. Reading and checking them imports neither torch nor coffea."""
