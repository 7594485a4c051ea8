"""Deployment: the CloudFormation templates, the compose file, and the commands that apply them."""
