"""`emberline lambda`: a client of the Lambda Runtime API that streams, and serves many calls at once."""
