"""What goes over the wire: request and reply types, and the errors."""
