"""The ways in: the HTTP app, the Lambda handler and the command line."""
