"""`python -m stoker`."""

from stoker.cli.main import program

if __name__ == "__main__":
    program()
