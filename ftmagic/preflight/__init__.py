"""Planning and checks. Recorded facts go in, and decisions and findings come out."""
