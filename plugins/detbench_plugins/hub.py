"""Find a model's files in the Hugging Face Hub's cache, and download those that are missing."""

import json
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import detbench

# These transformers model types are prompted with text, so they need a tokenizer.
OPEN_VOCABULARY_TYPES = ("owlvit", "owlv2", "grounding-dino")
_CONFIG_PATTERNS = ["*.json", "*.txt"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class HubModel:
    """A Hub repository, as a source of weights.

    Its configs and weights are kept in the Hub's own cache. Its code is never downloaded.
    """

    repository: str
    needs_config: bool = True
    """This is False for a timm backbone, of which only model.safetensors is read."""

    @property
    def address(self) -> str:
        return f"https://huggingface.co/{self.repository}"

    def cached(self) -> Path | None:
        """Return the cached folder if it is complete. Other programs often fetch only a part."""
        folder = self._cache_folder()
        return folder if folder and not self._missing_files(folder) else None

    def fetch(self) -> Path:
        """Return the complete folder, downloading it if need be, or raise `Unavailable`."""
        if cached := self.cached():
            return cached
        if detbench.is_offline():
            raise self._unavailable("DETBENCH_OFFLINE is set")
        from huggingface_hub import snapshot_download

        print(f"Downloading {self.address}", file=sys.stderr)
        # The client skips files that it has. Stop at the first weights file, because a repository
        # often has the same weights in both formats.
        for patterns in (_CONFIG_PATTERNS, *([name] for name in self._weight_files)):
            try:
                folder = Path(snapshot_download(self.repository, allow_patterns=patterns))
            except Exception as error:  # the Hub client's errors share no base class
                raise self._unavailable(_root_cause(error)) from None
            if _has_any(folder, self._weight_files):
                break
        if self._missing_files(folder):
            raise self._unavailable("the Hub did not give every file that loading needs")
        return folder

    @property
    def _weight_files(self) -> tuple[str, ...]:
        return _WEIGHT_FILES if self.needs_config else _WEIGHT_FILES[:1]

    def _cache_folder(self) -> Path | None:
        """Return the repository's folder in the cache, even if it is incomplete."""
        detbench.opt_out()
        from huggingface_hub import try_to_load_from_cache

        for name in (*_WEIGHT_FILES, "config.json", "preprocessor_config.json"):
            if isinstance(file := try_to_load_from_cache(self.repository, name), str):
                return Path(file).parent
        return None

    def _missing_files(self, folder: Path) -> str:
        """Name the files that loading needs and the folder lacks. Return "" if it lacks none."""
        groups = [self._weight_files]  # any one file of each group will do
        if self.needs_config:
            groups += [("config.json",), ("preprocessor_config.json", "processor_config.json")]
            if model_type(folder) in OPEN_VOCABULARY_TYPES:
                groups += [
                    ("tokenizer_config.json",),
                    ("tokenizer.json", "vocab.txt", "vocab.json"),
                ]
                if (folder / "vocab.json").is_file():
                    groups.append(("tokenizer.json", "merges.txt"))
        return ", ".join(" or ".join(names) for names in groups if not _has_any(folder, names))

    def _unavailable(self, cause: str) -> detbench.Unavailable:
        """Build the error for a failed download, naming what a partial cache lacks."""
        folder = self._cache_folder()
        missing = folder and self._missing_files(folder)
        cache_note = f" The cache lacks {missing}." if missing else ""
        return detbench.Unavailable(
            f"Cannot fetch {self.address} ({cause}).{cache_note} Copy its files to a folder and "
            "give that as =WEIGHTS."
        )


def _has_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)


def model_folder(path: Path) -> Path:
    """Return the folder of a transformers model, given that folder or a file in it."""
    return path if path.is_dir() else path.parent


def model_type(path: Path) -> str:
    """Return the `model_type` in a transformers model's config.json, or "" if there is none."""
    try:
        return str(json.loads((model_folder(path) / "config.json").read_bytes())["model_type"])
    except (OSError, ValueError, LookupError, TypeError):  # loading reports a broken config
        return ""


def _root_cause(error: BaseException) -> str:
    """Describe the first error in a chain.

    The Hub client words every failure as a missing local file, and chains the real cause to that.
    """
    while error.__cause__:
        error = error.__cause__
    return textwrap.shorten(f"{type(error).__name__}: {error}", 120, placeholder=" ...")


def hub_model(weights: str) -> HubModel | None:
    """Return the repository that `owner/name` names, unless that looks like a mistyped path."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights)
    has_file_suffix = weights.endswith((".pt", ".pth", ".bin", ".safetensors"))
    if is_hub_id and not has_file_suffix and not Path(weights).parent.exists():
        return HubModel(weights)
    return None
