"""One file over HTTP, through a connection that may drop."""

import sys
from pathlib import Path
from typing import BinaryIO

import requests
import tenacity
from requests import exceptions

TIMEOUT_S, FIRST_WAIT_S, BLOCK_BYTES = 20, 0.5, 1 << 16
TRIES, PATIENCE_S = 4, 30  # without getting any further
PASSING = (408, 429, 500, 502, 503, 504)
CAUSES = {
    exceptions.SSLError: "TLS failed; if a proxy has its own certificate, set REQUESTS_CA_BUNDLE",
    exceptions.ProxyError: "the proxy failed; see HTTPS_PROXY",
    exceptions.Timeout: "the host does not answer",
    exceptions.ChunkedEncodingError: "the download was cut short",
    exceptions.ConnectionError: "the host cannot be reached",
}


class TransferError(Exception):
    def __init__(self, cause: str, may_pass: bool) -> None:
        super().__init__(cause)
        self.may_pass = may_pass


def transfer(address: str, target: Path, announce: bool) -> None:
    """Write the whole file, or raise `TransferError`. A try goes on from where the last ended."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "may_pass", False)),
        stop=tenacity.stop_after_attempt(TRIES) | tenacity.stop_after_delay(PATIENCE_S),
        wait=tenacity.wait_exponential(FIRST_WAIT_S),
        reraise=True,
    )
    with open(target, "wb") as file:
        state = _Transfer(address, file, announce)
        while not retrying(state.get_further):
            pass


class _Transfer:
    def __init__(self, address: str, file: BinaryIO, announce: bool) -> None:
        self._address, self._file, self._announce = address, file, announce
        self._version, self._furthest = "", 0

    def get_further(self) -> bool:
        """Whether the file is whole. Raises if it is no longer than it has been."""
        try:
            self._request()
        except exceptions.RequestException as error:
            if self._version and self._file.tell() > self._furthest:
                self._furthest = self._file.tell()
                return False
            cause = next((c for kind, c in CAUSES.items() if isinstance(error, kind)), str(error))
            raise TransferError(cause, not isinstance(error, exceptions.SSLError)) from None
        return True

    def _request(self) -> None:
        headers = {"Accept-Encoding": "identity"}
        if self._version:  # the host sends all of a file that has changed since
            headers |= {"Range": f"bytes={self._file.tell()}-", "If-Range": self._version}
        with requests.get(self._address, headers=headers, stream=True, timeout=TIMEOUT_S) as reply:
            status, said = reply.status_code, reply.headers
            if not reply.ok or said.get("Content-Type", "").startswith("text/html"):
                raise TransferError(f"HTTP {status} and no file", status in PASSING)
            if status != requests.codes.partial_content:
                self._file.seek(0)
                self._file.truncate()
                self._version = said.get("ETag") or said.get("Last-Modified", "")
            if self._announce:
                length, self._announce = int(said.get("Content-Length", 0)), False
                size = f" ({length / 1e6:.0f} MB)" if length else ""
                print(f"Downloading {self._address}{size}", file=sys.stderr)
            self._file.writelines(reply.iter_content(BLOCK_BYTES))
