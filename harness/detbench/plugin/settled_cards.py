"""The cache of model cards that trials on labelled images have settled for exported files."""

from pathlib import Path

from detbench.core.digests import value_digest
from detbench.core.downloads import cache_folder
from detbench.core.files import read_text, write_file
from detbench.plugin.specs import DetectorSpec
from detbench.plugin.weights import weight_files, weights_digest

LATEST = "latest"


class SettledCards:
    """One file's cards, by a hash of the images and labels that each was tried on."""

    def __init__(self, spec: DetectorSpec, weights: Path) -> None:
        contents = weights_digest(weights, weight_files(weights, spec))
        self._folder = cache_folder() / "cards" / value_digest([spec.name, contents])

    def read(self, trial_key: str = LATEST) -> str:
        """Return the card that these trials settled, or by default the latest; or else nothing."""
        path = self._folder / f"{trial_key}.toml"
        return read_text(path) if path.exists() else ""

    def write(self, trial_key: str, card: str) -> None:
        """Keep a card for these trials, and as the one for commands that have no labels."""
        for key in (trial_key, LATEST):
            write_file(self._folder / f"{key}.toml", card)
