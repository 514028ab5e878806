"""Extended ABCD (arXiv:1906.10831) on any grid."""
