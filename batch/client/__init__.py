"""`emberline batch`: its commands, and what they share."""
