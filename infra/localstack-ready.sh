#!/bin/sh
# LocalStack runs this once it is ready, to create the bucket and the queues.
exec awslocal cloudformation deploy --stack-name emberline-storage --template-file "${1:-/etc/emberline/storage.yaml}"
