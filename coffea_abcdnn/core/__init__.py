"""What every layer shares: tables, regions, templates and predictions."""
