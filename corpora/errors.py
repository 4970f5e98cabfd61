"""Why one row cannot be used."""


class BadRow(Exception):
    """Raised while a row is handled. `reason` is the name that it is counted under."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason
        self.problem = problem

    def __str__(self) -> str:
        return self.problem
