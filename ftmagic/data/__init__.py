"""From the user's sources to one row shape, and on to tokens and labels."""
