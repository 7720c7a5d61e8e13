"""Reads audio from Amazon S3 or an S3-compatible store. Needs the `aws` extra."""

import threading
from contextlib import closing, suppress
from typing import Any

from dejavox import limits
from dejavox.errors import DejavoxError, Outage, Rejected, needs_extra
from dejavox.ingest.stores import AT_ONCE, NotThere, TooLarge
from dejavox.settings import Settings

with needs_extra("aws"):
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from urllib3.exceptions import HTTPError

# The S3 error codes that concern only one object. Any other failure is an outage.
_NOT_THERE = {
    "NoSuchKey": "an object that does not exist",
    # Without the right to list a bucket, this is also the answer for a missing object.
    "AccessDenied": "an object that does not exist, or that Dejavox may not read",
}
_UNREADABLE = ("InvalidObjectState", "KeyTooLongError", "InvalidURI", "XMinioInvalidObjectName")


class _TooSlow(Rejected):
    pass


class Bucket:
    def __init__(self, prefix: str, settings: Settings) -> None:
        """Create the S3 client, with credentials from the standard AWS locations."""
        self._bucket, _, self._start = prefix.removeprefix("s3://").partition("/")
        config = Config(
            connect_timeout=limits.MAX_FETCH_SECONDS / 2,
            read_timeout=limits.MAX_FETCH_SECONDS,
            retries={"total_max_attempts": 1},
            max_pool_connections=AT_ONCE + 1,
        )
        try:
            self._client = boto3.Session().client(
                "s3",
                region_name=settings.aws_region,
                endpoint_url=settings.s3_endpoint,
                verify=settings.s3_ca,
                config=config,
            )
        except (BotoCoreError, ValueError) as error:
            raise DejavoxError(
                f"Check s3_endpoint, aws_region and the AWS settings ({type(error).__name__})."
            ) from None
        self._client.meta.events.register("before-parse.s3", _refuse_redirects)

    def read(self, name: str, most_bytes: int) -> bytes:
        """Read one object, retrying once if the read times out.

        A store that fails in mid-read looks like one slow object. The retry tells the two apart.
        """
        with suppress(_TooSlow):
            return self._read_once(name, most_bytes)
        return self._read_once(name, most_bytes)

    def _read_once(self, name: str, most_bytes: int) -> bytes:
        try:
            answer = self._client.get_object(Bucket=self._bucket, Key=self._start + name)
            with closing(answer["Body"]) as body:
                if "ETag" not in answer and "html" in answer.get("ContentType", ""):
                    raise self._outage("a web page")
                if answer.get("ContentLength", 0) > most_bytes:
                    raise TooLarge
                return _within_limits(body, most_bytes)
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            if code in _NOT_THERE:
                raise NotThere(f"audio points to {_NOT_THERE[code]}") from None
            if code in _UNREADABLE:
                raise Rejected(f"audio points to an object that cannot be read ({code})") from None
            raise self._outage(code[:40]) from None
        except (BotoCoreError, HTTPError, OSError) as error:
            raise self._outage(type(error).__name__) from None

    def _outage(self, cause: str) -> Outage:
        return Outage(f"Cannot read the audio in the bucket {self._bucket} ({cause}).")


def _refuse_redirects(response_dict: dict[str, Any], **_: object) -> None:
    """Reject a redirect, which botocore would follow to whichever region the response names."""
    if 300 <= response_dict["status_code"] < 400:
        raise Rejected("the store answered with a redirect; check s3_endpoint and aws_region")


def _within_limits(body: Any, most_bytes: int) -> bytes:
    """Read a response body, within the limits on size and time.

    A socket time-out never fires while bytes trickle in, so a timer ends the read.
    """
    is_late = threading.Event()

    def cut_off() -> None:
        is_late.set()
        with suppress(RuntimeError, ValueError, OSError):  # The read has just ended by itself.
            body._raw_stream.shutdown()

    timer = threading.Timer(limits.MAX_FETCH_SECONDS, cut_off)
    timer.daemon = True
    timer.start()
    try:
        data: bytes = body.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise TooLarge
        body.read(1)  # At the end, the library checks the length and the checksum.
    finally:
        timer.cancel()
        if is_late.is_set():
            raise _TooSlow(f"audio took over {limits.MAX_FETCH_SECONDS} s to fetch")
    return data
