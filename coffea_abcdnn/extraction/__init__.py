"""From files to tables: filesets, workers, the user's processor and blinding."""
