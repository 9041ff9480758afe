"""What a run becomes for use elsewhere. Each export is loaded again and compared."""
