#!/bin/sh
# LocalStack runs this once it is ready.
exec awslocal cloudformation deploy --stack-name emberline-storage --template-file "${1:-/etc/emberline/storage.yaml}"
