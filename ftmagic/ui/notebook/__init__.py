"""The magics: parse, call the API, display."""
