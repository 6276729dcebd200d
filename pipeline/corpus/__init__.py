"""From a dump or text files to clean documents."""
