"""`python -m hatvee` is the command `hatvee`."""

from hatvee.cli import main

if __name__ == "__main__":
    main(prog_name="hatvee")
