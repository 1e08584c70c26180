"""Weights on the Hugging Face Hub."""

import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import detbench

_SETTINGS = ["*.json", "*.txt"]


@dataclass(frozen=True)
class HubModel:
    """A repository's settings and weights, kept in the Hub's own cache. Never its code."""

    repository: str
    needs_config: bool = True

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}"

    def cached(self) -> Path | None:
        detbench.opt_out()
        from huggingface_hub import try_to_load_from_cache

        for name in ("model.safetensors", "pytorch_model.bin"):
            if isinstance(found := try_to_load_from_cache(self.repository, name), str):
                folder = Path(found).parent
                return (
                    folder if (folder / "config.json").is_file() or not self.needs_config else None
                )
        return None

    def fetch(self) -> Path:
        if found := self.cached():
            return found
        if detbench.is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        from huggingface_hub import snapshot_download

        print(f"Downloading {self.address}", file=sys.stderr)
        # The weights come last, so that their presence shows the whole to be there.
        for patterns in (_SETTINGS, ["model.safetensors"], ["pytorch_model.bin"]):
            try:
                snapshot_download(self.repository, allow_patterns=patterns)
            except Exception as error:  # the Hub client's errors share no base
                raise self._unavailable(_root_cause(error)) from None
            if found := self.cached():
                return found
        raise self._unavailable("it holds no model.safetensors or pytorch_model.bin")

    def _unavailable(self, cause: str) -> detbench.Unavailable:
        return detbench.Unavailable(
            f"Cannot fetch {self.address} ({cause}). Copy its files to a folder and give that "
            "as =WEIGHTS."
        )


def _root_cause(error: BaseException) -> str:
    """The client words every failure as a missing local file, and chains the real one to it."""
    while error.__cause__:
        error = error.__cause__
    return textwrap.shorten(f"{type(error).__name__}: {error}", 120, placeholder=" ...")


def hub_model(written: str) -> HubModel | None:
    """The repository that `owner/name` stands for, unless that looks like a mistyped path."""
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", written)
    is_file = written.endswith((".pt", ".pth", ".bin", ".safetensors"))
    return (
        HubModel(written) if is_id and not is_file and not Path(written).parent.exists() else None
    )
