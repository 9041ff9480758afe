"""From an error that has happened to its real cause and cure."""
