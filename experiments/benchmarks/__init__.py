"""Scripts that time tenfold beside outside peers."""
