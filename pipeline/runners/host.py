from typing import Any

from genobeam.pipeline import runners


class _Kept(list[Any]):
    def __enter__(self) -> None:
        self.append(kept := runners.root_logger_kept())
        kept.__enter__()

    def __exit__(self, *_: object) -> None:
        self.pop().__exit__(None, None, None)


root_logger_kept = _Kept()
