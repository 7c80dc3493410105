"""An HTTP download as a readable file that resumes after connection errors."""

import io
from contextlib import suppress
from typing import Any

import requests
import tenacity
import urllib3

from tta_methods.errors import InputError
from tta_methods.version import VERSION

MAX_ATTEMPTS = 8  # consecutive attempts that receive no data
TIMEOUT_SECONDS = 60
MAX_BACKOFF_SECONDS = 30
MAX_RETRY_DELAY_SECONDS = 3600  # for a Retry-After header
_NETWORK_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def is_retryable(error: BaseException) -> bool:
    """Return whether `error` is a transient network or server failure."""
    if isinstance(error, requests.HTTPError):
        return error.response.status_code in _RETRYABLE_STATUS_CODES
    is_invalid_url = isinstance(error, ValueError)
    return isinstance(error, _NETWORK_ERRORS) and not is_invalid_url


def _get_retry_delay(attempt: Any) -> float:
    """Return the seconds of the server's Retry-After header, or else of exponential backoff."""
    response: Any = getattr(attempt.outcome.exception(), "response", None)
    with suppress(AttributeError, KeyError, urllib3.exceptions.InvalidHeader):
        delay = urllib3.Retry().parse_retry_after(response.headers["Retry-After"])
        return min(delay, MAX_RETRY_DELAY_SECONDS)
    return tenacity.wait_exponential(max=MAX_BACKOFF_SECONDS)(attempt)


class Download(io.RawIOBase):
    """A raw binary stream of the content of `url`, starting at the byte offset `position`."""

    def __init__(self, url: str, position: int = 0) -> None:
        self.url = url
        self.position = position
        self._body: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._read_chunk(len(buffer))
        except _NETWORK_ERRORS as error:
            raise InputError(
                f"The download of {self.url} failed at byte {self.position:,}: {error}"
            ) from error
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        if self._body:
            self._body.close()
        super().close()

    @tenacity.retry(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=_get_retry_delay,
        reraise=True,
    )
    def _read_chunk(self, size: int) -> bytes:
        body = self._body or self._open_connection()
        self._body = None  # if the read fails, the retry opens a new connection
        data = body.read1(size)
        self._body = body
        return data

    def _open_connection(self) -> Any:
        headers = {
            "Range": f"bytes={self.position}-",
            "Accept-Encoding": "identity",
            "User-Agent": f"tta_methods/{VERSION}",  # Zenodo blocks the default of requests
        }
        response = requests.get(self.url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        if response.status_code == requests.codes.range_not_satisfiable:  # `position` is the end of the file
            return io.BytesIO()
        response.raise_for_status()
        ignored_range = response.status_code == requests.codes.ok
        bytes_to_skip = self.position if ignored_range else 0
        while bytes_to_skip and (skipped := response.raw.read(min(bytes_to_skip, 2**20))):
            bytes_to_skip -= len(skipped)
        return response.raw
