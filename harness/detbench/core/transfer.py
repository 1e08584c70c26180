"""Download one file over HTTP, retrying and resuming if the connection drops."""

import sys
from pathlib import Path
from typing import BinaryIO

import requests
import tenacity
from requests import exceptions

# Set by judgement: how long to wait for a connection, or for more data.
TIMEOUT_S = 20
# Set by judgement: the wait before the first retry, which then doubles.
FIRST_WAIT_S = 0.5
# Set by judgement: how much of a reply is read at a time.
BLOCK_BYTES = 1 << 16
# A download is given up after this many tries, or this long, without any progress.
# Both limits are set by judgement.
TRIES = 4
PATIENCE_S = 30
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# The message for each kind of failure. The first match is used, so subclasses come first.
CAUSES = {
    exceptions.SSLError: "TLS failed; if a proxy has its own certificate, set REQUESTS_CA_BUNDLE",
    exceptions.ProxyError: "the proxy failed; see HTTPS_PROXY",
    exceptions.Timeout: "the host does not answer",
    exceptions.ChunkedEncodingError: "the download was cut short",
    exceptions.ConnectionError: "the host cannot be reached",
}


class TransferError(Exception):
    """A download failed. `is_transient` says whether trying again may help."""

    def __init__(self, cause: str, is_transient: bool) -> None:
        super().__init__(cause)
        self.is_transient = is_transient


def transfer(address: str, target: Path, announce: bool) -> None:
    """Download `address` to `target`, or raise `TransferError`.

    A retry resumes where the last try ended, if the host allows it. With `announce`, one line is
    printed to stderr when the download starts.
    """
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "is_transient", False)),
        stop=tenacity.stop_after_attempt(TRIES) | tenacity.stop_after_delay(PATIENCE_S),
        wait=tenacity.wait_exponential(FIRST_WAIT_S),
        reraise=True,
    )
    with open(target, "wb") as file:
        download = _ResumableDownload(address, file, announce)
        # Each call of `retrying` starts its count afresh, so progress resets the limits.
        while not retrying(download.advance):
            pass


class _ResumableDownload:
    """The state of one download across several requests."""

    def __init__(self, address: str, file: BinaryIO, announce: bool) -> None:
        self._address = address
        self._file = file
        self._announce = announce
        self._version = ""  # the ETag or Last-Modified header, without which we cannot resume
        self._most_bytes = 0

    def advance(self) -> bool:
        """Make one request, and return whether the file is now complete.

        A failed request raises `TransferError`, unless it got further than any before and can be
        resumed.
        """
        try:
            self._request()
        except exceptions.RequestException as error:
            if self._version and self._file.tell() > self._most_bytes:
                self._most_bytes = self._file.tell()
                return False
            cause = next(
                (message for kind, message in CAUSES.items() if isinstance(error, kind)), str(error)
            )
            raise TransferError(cause, not isinstance(error, exceptions.SSLError)) from None
        return True

    def _request(self) -> None:
        """Request the rest of the file and append it, or start again if the host sends it all."""
        headers = {"Accept-Encoding": "identity"}
        if self._version:  # with If-Range, the host sends the whole file again if it has changed
            headers |= {"Range": f"bytes={self._file.tell()}-", "If-Range": self._version}
        with requests.get(self._address, headers=headers, stream=True, timeout=TIMEOUT_S) as reply:
            status = reply.status_code
            reply_headers = reply.headers
            # An HTML page in place of a file is usually a login or an error page.
            if not reply.ok or reply_headers.get("Content-Type", "").startswith("text/html"):
                raise TransferError(f"HTTP {status} and no file", status in TRANSIENT_STATUSES)
            if status != requests.codes.partial_content:
                self._file.seek(0)
                self._file.truncate()
                self._version = reply_headers.get("ETag") or reply_headers.get("Last-Modified", "")
            if self._announce:
                length = int(reply_headers.get("Content-Length", 0))
                self._announce = False
                size = f" ({length / 1e6:.0f} MB)" if length else ""
                print(f"Downloading {self._address}{size}", file=sys.stderr)
            self._file.writelines(reply.iter_content(BLOCK_BYTES))
