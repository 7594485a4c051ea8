"""Sends a request straight to the queue and reads its result from the bucket, with no HTTP API between.

It needs AWS credentials, and the EMBERLINE_QUEUE_URL and EMBERLINE_STORE (s3://...) that a worker has.
"""

import json
import os
import uuid

import boto3

job_id = f"example-{uuid.uuid4().hex}"  # sending the same id again would start nothing new
body = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 20}
job = {"version": 1, "type": "request", "id": job_id, "body": body}
boto3.client("sqs").send_message(QueueUrl=os.environ["EMBERLINE_QUEUE_URL"], MessageBody=json.dumps(job))

store = os.environ["EMBERLINE_STORE"].removeprefix("s3://").rstrip("/")
bucket, key = f"{store}/outbox/{job_id}.json".split("/", 1)
s3 = boto3.client("s3")
s3.get_waiter("object_exists").wait(Bucket=bucket, Key=key, WaiterConfig={"Delay": 1, "MaxAttempts": 900})
print(json.dumps(json.load(s3.get_object(Bucket=bucket, Key=key)["Body"]), indent=2))
