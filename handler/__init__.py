"""The entry points: the HTTP app and its console, the Lambda handler and runtime, and the command line."""
