"""Files as people save them: read into rows and requests, and written back as tables."""
