"""What Lambda hands to a function."""

import base64
import json
from types import SimpleNamespace

import httpx2

SCHEDULE = {"source": "aws.events", "detail-type": "Scheduled Event", "detail": {}}


def context(seconds=900):
    return SimpleNamespace(get_remaining_time_in_millis=lambda: seconds * 1000)


def url_event(request):
    return {
        "version": "2.0",
        "routeKey": "$default",
        "rawPath": request.url.raw_path.partition(b"?")[0].decode(),
        "rawQueryString": request.url.query.decode(),
        "headers": dict(request.headers),
        "requestContext": {
            "http": {"method": request.method, "path": request.url.path, "sourceIp": "192.0.2.1"}
        },
        "body": base64.b64encode(request.read()).decode(),
        "isBase64Encoded": True,
    }


def function_url(handler):
    """An HTTP client whose requests become events for `handler`."""

    def call(request):
        reply = json.loads(json.dumps(handler(url_event(request), context())))
        body = base64.b64decode(reply["body"]) if reply["isBase64Encoded"] else reply["body"].encode()
        return httpx2.Response(reply["statusCode"], headers=reply["headers"], content=body)

    return httpx2.Client(transport=httpx2.MockTransport(call))
