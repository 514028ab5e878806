"""Data-driven background estimates for coffea: ABCDnn, extended ABCD and hemisphere mixing."""
