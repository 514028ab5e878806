"""ABCDnn (arXiv:2008.03636): a flow for the shape, and extended ABCD for the yield."""
