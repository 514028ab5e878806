"""One package for each way to predict a background."""
