"""The neural autoregressive flow and its trainer. They need only numpy and torch."""
