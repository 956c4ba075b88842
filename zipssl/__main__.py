"""`python -m zipssl`."""

from zipssl.cli import drop_working_directory, main

if __name__ == "__main__":
    drop_working_directory()
    main()
