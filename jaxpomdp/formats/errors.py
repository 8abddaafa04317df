"""What every reader raises."""


class ModelFileError(ValueError):
    """A fault in a model file. `kind` classifies it; `line` counts from 1, or is None if no one line is at fault."""

    def __init__(self, path: str, line: int | None, kind: str, cause: str) -> None:
        super().__init__(path, line, kind, cause)
        self.path, self.line, self.kind, self.cause = path, line, kind, cause

    def __str__(self) -> str:
        return f"{self.path}{'' if self.line is None else f':{self.line}'}: {self.cause}"
