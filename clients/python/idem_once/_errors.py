"""The two exceptions."""


class NotDone(Exception):
    """Raise it where you know that nothing happened. The next call then runs."""


class IdemError(Exception):
    """The guard's answer when it has no result to give.

    `code` is such as "in_progress", "outcome_unknown" or "request_mismatch". `id` is the record's, for
    `idem show` and `repeat_of`. If the same call can succeed later, `retry_after` has the seconds to wait first.
    """

    def __init__(self, code: str, message: str, id: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(code, message, id, retry_after)
        self.code = code
        self.message = message
        self.id = id
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f" (record {self.id})" if self.id else "")
