"""Weights on the Hugging Face Hub."""

import json
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import detbench

PROMPTED = ("owlvit", "owlv2", "grounding-dino")  # the model types that need a tokenizer
_SETTINGS = ["*.json", "*.txt"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class HubModel:
    """A repository's settings and weights, kept in the Hub's own cache. Never its code."""

    repository: str
    needs_config: bool = True
    """False for a timm backbone, of which only model.safetensors is read."""

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}"

    def cached(self) -> Path | None:
        """Return the cached folder if it is whole. Other programs often fetch only a part."""
        folder = self._folder()
        return folder if folder and not self._missing(folder) else None

    def fetch(self) -> Path:
        if found := self.cached():
            return found
        if detbench.is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        from huggingface_hub import snapshot_download

        print(f"Downloading {self.address}", file=sys.stderr)
        # The client skips files that it has. Stop early, so as not to get the weights twice.
        for patterns in (_SETTINGS, *([name] for name in self._weights)):
            try:
                folder = Path(snapshot_download(self.repository, allow_patterns=patterns))
            except Exception as error:  # the Hub client's errors share no base
                raise self._unavailable(_root_cause(error)) from None
            if any((folder / name).is_file() for name in self._weights):
                break
        if self._missing(folder):
            raise self._unavailable("the Hub did not give every file that loading needs")
        return folder

    @property
    def _weights(self) -> tuple[str, ...]:
        return _WEIGHTS if self.needs_config else _WEIGHTS[:1]

    def _folder(self) -> Path | None:
        """Return the repository's folder in the cache, however little it holds."""
        detbench.opt_out()
        from huggingface_hub import try_to_load_from_cache

        for name in (*_WEIGHTS, "config.json", "preprocessor_config.json"):
            if isinstance(found := try_to_load_from_cache(self.repository, name), str):
                return Path(found).parent
        return None

    def _missing(self, folder: Path) -> str:
        """Name the files that loading needs and the folder lacks."""
        needs = [self._weights]  # any one file of each group will do
        if self.needs_config:
            needs += [("config.json",), ("preprocessor_config.json", "processor_config.json")]
            if _model_type(folder) in PROMPTED:
                needs += [("tokenizer_config.json",), ("tokenizer.json", "vocab.txt", "vocab.json")]
                if (folder / "vocab.json").is_file():
                    needs.append(("tokenizer.json", "merges.txt"))
        absent = (names for names in needs if not any((folder / name).is_file() for name in names))
        return ", ".join(" or ".join(names) for names in absent)

    def _unavailable(self, cause: str) -> detbench.Unavailable:
        folder = self._folder()
        lack = (
            f" The cache lacks {missing}." if folder and (missing := self._missing(folder)) else ""
        )
        return detbench.Unavailable(
            f"Cannot fetch {self.address} ({cause}).{lack} Copy its files to a folder and give "
            "that as =WEIGHTS."
        )


def _model_type(folder: Path) -> str:
    try:
        return str(json.loads((folder / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, LookupError, TypeError):  # loading reports a broken config
        return ""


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
