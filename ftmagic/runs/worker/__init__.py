"""The process that trains. It shares only the run folder with the kernel."""
