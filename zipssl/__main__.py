"""`python -m zipssl`."""

from zipssl.cli import main

if __name__ == "__main__":
    main()
