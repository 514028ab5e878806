"""A result as text, histograms and a web page."""
