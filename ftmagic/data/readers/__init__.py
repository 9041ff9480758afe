"""One reader for each kind of source. Each gives a `Table` of raw records."""
