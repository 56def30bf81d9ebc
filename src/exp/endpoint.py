"""Post JSON to the user's server, with a time limit and a bounded number of retries."""

import os
import re
from typing import Annotated, Any

import urllib3
from pydantic import AfterValidator

from exp.errors import UserCodeError, UserError, first_line
from exp.progress import made_progress

_WORTH_RETRYING = (408, 425, 429, 500, 502, 503, 504)
_FAULT_OF_THE_REQUEST = (400, 413, 422)
_LONGEST_WAIT = 30  # seconds


class Refused(UserCodeError):
    """The server works, but won't take this request."""


def without_secrets(url: str) -> str:
    parts = urllib3.util.parse_url(url)
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.host:
        raise ValueError("should be an address such as http://localhost:8000")
    if parts.auth or re.search(r"(key|token|secret|password|auth|sig|signature)=", parts.query or "", re.IGNORECASE):
        raise ValueError("holds a secret, which would be saved with the run; put that in an environment variable")
    return url


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("should be the name of an environment variable, such as JUDGE_KEY, and not the key itself")
    return name


Url = Annotated[str, AfterValidator(without_secrets)]
VariableName = Annotated[str, AfterValidator(_variable_name)]


class Endpoint:
    def __init__(self, url: str, key_variable: str | None, timeout: float, retries: int, setting: str) -> None:
        self.url, self._key = url, os.environ.get(key_variable or "", "").strip()
        if key_variable and not self._key:
            raise UserError(f"{setting}.key_variable names {key_variable}, which is not set. Export it.")
        self._retries = urllib3.Retry(
            retries,
            allowed_methods=None,
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=0.5,
            backoff_max=_LONGEST_WAIT,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(headers=headers, timeout=timeout, maxsize=32)

    def post(self, body: Any) -> Any:
        try:
            response = self._pool.request("POST", self.url, json=body, retries=self._retries, redirect=False)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise self._failure(f"gave no answer: {first_line(getattr(error, 'reason', error))}") from None
        made_progress()
        text = response.data.decode(errors="replace")
        try:
            if response.status == 200:
                return response.json()
        except ValueError:
            raise self._failure(f"answered with something other than JSON: {text}") from None
        failure = self._failure(f"answered {response.status}: {text}")
        raise Refused(*failure.args) if response.status in _FAULT_OF_THE_REQUEST else failure

    def _failure(self, problem: str) -> UserCodeError:
        """A server may quote the key back, and this message is saved with the run."""
        return UserCodeError(f"{self.url} {problem.replace(self._key, '***') if self._key else problem:.300}")
