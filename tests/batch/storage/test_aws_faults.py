"""Answers that AWS gives and no emulator does."""

from urllib.parse import urlsplit

import pytest
from botocore.stub import Stubber

from batch.storage.s3 import S3Store
from batch.storage.sqs import SqsQueue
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


def hosts_of_links(store):
    return {urlsplit(link).netloc for link in (store.download_url("k", "a.csv"), store.upload_url("k"))}


@pytest.mark.parametrize(
    ("bucket", "host"),
    [("bucket", "bucket.s3.eu-west-1.amazonaws.com"), ("with.dots", "s3.eu-west-1.amazonaws.com")],
)
def test_links_name_the_host_of_the_region(monkeypatch, bucket, host):
    def as_with_no_endpoint(builtins, context, **_):
        assert context["is_presign_request"]  # which only makes text: calls stay on loopback
        builtins.update({"SDK::Endpoint": None, "AWS::S3::ForcePathStyle": False})

    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    store = S3Store(f"s3://{bucket}")
    store.client.meta.events.register_first("before-endpoint-resolution.s3", as_with_no_endpoint)
    assert hosts_of_links(store) == {host}


def test_links_to_a_custom_endpoint_keep_its_host(monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9")
    assert hosts_of_links(S3Store("s3://bucket")) == {"localhost:9"}
    assert hosts_of_links(S3Store("s3://bucket", "http://127.0.0.1:9")) == {"127.0.0.1:9"}


def test_entries_that_fail_inside_a_200_are_sent_again():
    queue = SqsQueue("http://127.0.0.1:9/queue")
    failed = {"Successful": [], "Failed": [{"Id": "1", "SenderFault": False, "Code": "InternalError"}]}
    again = {"QueueUrl": "http://127.0.0.1:9/queue", "Entries": [{"Id": "0", "MessageBody": "b"}]}
    with Stubber(queue.client) as sqs:
        sqs.add_response("send_message_batch", failed)
        sqs.add_response("send_message_batch", {"Successful": [], "Failed": []}, again)
        queue.send(["a", "b", "c"])
        sqs.assert_no_pending_responses()
