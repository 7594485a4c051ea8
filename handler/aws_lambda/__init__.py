"""Running on AWS Lambda: event handling, CloudWatch metrics, and a custom runtime that streams replies."""
