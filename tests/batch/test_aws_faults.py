"""Answers that AWS gives and no emulator does."""

import pytest
from botocore.stub import Stubber

from batch.queue.sqs import SqsQueue
from batch.store.s3 import S3Store
from emberline.protocol.errors import Unavailable


@pytest.mark.parametrize("then", ["won", "lost"])
def test_a_409_is_retried_until_the_race_is_decided(then):
    store = S3Store("s3://bucket")
    with Stubber(store.client) as s3:
        s3.add_client_error("put_object", "ConditionalRequestConflict", http_status_code=409)
        if then == "won":
            s3.add_response(
                "put_object", {}, {"Bucket": "bucket", "Key": "k", "Body": b"x", "IfNoneMatch": "*"}
            )
        else:
            s3.add_client_error("put_object", "PreconditionFailed", http_status_code=412)
        assert store.create("k", b"x") == (then == "won")


@pytest.mark.parametrize(
    ("code", "status"), [("AccessDenied", 403), ("NoSuchBucket", 404), ("SlowDown", 503)]
)
def test_a_failed_read_is_never_taken_for_a_missing_record(code, status):
    store = S3Store("s3://bucket")
    with Stubber(store.client) as s3:
        s3.add_client_error("get_object", code, http_status_code=status)
        with pytest.raises(Unavailable, match=code):
            store.read("k")


def test_entries_that_fail_inside_a_200_are_sent_again():
    queue = SqsQueue("http://127.0.0.1:9/queue")
    failed = {"Successful": [], "Failed": [{"Id": "1", "SenderFault": False, "Code": "InternalError"}]}
    again = {"QueueUrl": "http://127.0.0.1:9/queue", "Entries": [{"Id": "0", "MessageBody": "b"}]}
    with Stubber(queue.client) as sqs:
        sqs.add_response("send_message_batch", failed)
        sqs.add_response("send_message_batch", {"Successful": [], "Failed": []}, again)
        queue.send(["a", "b", "c"])
        sqs.assert_no_pending_responses()
