"""S3 and SQS, emulated by MiniStack."""

import functools
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import boto3

from tests.support.processes import free_port, running, tool_environment, wait_for


@contextmanager
def running_emulator(folder):
    command = [tool_environment("ministack", "ministack==1.5.33") / "ministack"]
    port = free_port()
    env = {
        "BIND_HOST": "127.0.0.1",
        "MINISTACK_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
    }
    with running(command, folder / "ministack.log", env) as process:
        wait_for(f"http://127.0.0.1:{port}/_ministack/health", process)
        yield f"http://127.0.0.1:{port}"


_session = functools.cache(boto3.Session)  # each one parses the services' descriptions anew


@dataclass
class Aws:
    s3: Any
    sqs: Any
    bucket: str
    queue_url: str

    @classmethod
    def create(cls, name):
        s3, sqs = _session().client("s3"), _session().client("sqs")
        s3.create_bucket(Bucket=name)
        return cls(s3, sqs, name, sqs.create_queue(QueueName=name)["QueueUrl"])

    @property
    def settings(self):
        return {"store": f"s3://{self.bucket}/ember", "queue_url": self.queue_url}

    @property
    def queue_arn(self):
        reply = self.sqs.get_queue_attributes(QueueUrl=self.queue_url, AttributeNames=["QueueArn"])
        return reply["Attributes"]["QueueArn"]

    def receive_event(self, most=10):
        """What an event source mapping would hand to a function."""
        reply = self.sqs.receive_message(QueueUrl=self.queue_url, MaxNumberOfMessages=most)
        source = {"eventSource": "aws:sqs", "eventSourceARN": self.queue_arn}
        records = [
            source | {"messageId": m["MessageId"], "receiptHandle": m["ReceiptHandle"], "body": m["Body"]}
            for m in reply.get("Messages", [])
        ]
        return {"Records": records} if records else None

    def acknowledge(self, event, reply):
        failed = {failure["itemIdentifier"] for failure in reply["batchItemFailures"]}
        for record in event["Records"]:
            if record["messageId"] not in failed:
                self.sqs.delete_message(QueueUrl=self.queue_url, ReceiptHandle=record["receiptHandle"])
