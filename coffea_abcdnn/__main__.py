"""`python -m coffea_abcdnn` is the `abcdnn` command."""

from coffea_abcdnn.cli import main

if __name__ == "__main__":
    main()
