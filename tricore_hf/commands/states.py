"""The options --load_state and --save_state."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tricore_hf.streaming import TriCoreStream


class StateFiles:
    """Checks both files before any work is done. If they are one file, it need not exist yet."""

    def __init__(self, load_state: str | None, save_state: str | None) -> None:
        self.source, self.target = (None if x is None else Path(x).expanduser() for x in (load_state, save_state))
        self.is_one_file = bool(self.source and self.target and self.source.resolve() == self.target.resolve())
        if self.source is not None and not self.source.is_file():
            if self.source.exists() or not self.is_one_file:
                raise FileNotFoundError(f"--load_state {load_state} is not a file. Make one with --save_state.")
            self.source = None
        if self.target is not None:
            self._check_target(self.target)

    @staticmethod
    def _check_target(path: Path) -> None:
        from tricore_hf.cache_tricore import TriCoreCache
        from tricore_hf.train.files import staging

        if path.exists() and not (path.is_file() and path.stat().st_size == 0):
            try:
                if not path.is_file():
                    raise ValueError("It is a folder or a device.")
                TriCoreCache.load(path)
            except ValueError as error:
                cause = f"--save_state {path} exists, and is not a state that can be read"
                raise FileExistsError(f"{cause}. Name another file, or remove this one.") from error
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging(path.parent):  # fails now if the folder cannot be written to
            pass

    def open(self, model: Any, compile: bool | None = None) -> "TriCoreStream":
        from tricore_hf.streaming import TriCoreStream

        if self.source is None or (self.is_one_file and not self.source.stat().st_size):
            return TriCoreStream(model, compile=compile)
        try:
            stream = TriCoreStream.load(model, self.source, compile)
        except ValueError as error:
            cause = str(error).partition(" To use it anyway")[0]
            raise ValueError(f"Cannot use --load_state {self.source}. {cause} Read the text again.") from error
        if (rows := stream.cache.batch_size) > 1:
            raise ValueError(f"--load_state {self.source} holds {rows} rows. Save one of cache.split() instead.")
        return stream

    def save(self, stream: "TriCoreStream") -> None:
        from tricore_hf.train.files import staging

        if self.target is not None:
            with staging(self.target.parent) as scratch:
                stream.save(scratch / self.target.name)
