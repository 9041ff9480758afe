"""The magics, the form and the command line. Each parses, calls the API and displays."""
