"""What the plugins offer, and what is installed and cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from detbench.core.tables import Tabular
from detbench.models.registry import Registry
from detbench.models.specs import DetectorSpec, RuntimeSpec

if TYPE_CHECKING:
    import pandas as pd


class Entry(NamedTuple):
    detector: str
    family: str
    licence: str
    weights: str
    """Their state, or what must be installed first."""
    trains: bool
    published_ap: float | None
    published_by: str
    weights_licence: str


@dataclass(frozen=True)
class Catalogue(Tabular):
    """The outcome of `list_plugins`."""

    detectors: list[Entry]
    runtimes: dict[str, str]
    """By name: what must be installed first, if anything."""
    nms_methods: list[str]
    problems: list[str]
    """Plugins that are broken or clash."""

    @classmethod
    def of(cls, registry: Registry) -> Catalogue:
        specs = registry.detectors.values()
        return cls(
            [
                Entry(
                    s.name,
                    s.family,
                    s.licence,
                    _state(s),
                    bool(s.train),
                    s.published_ap,
                    s.published_by,
                    s.weights_licence,
                )
                for s in specs
            ],
            {name: _needs(spec) for name, spec in registry.runtimes.items()},
            list(registry.nms_methods),
            registry.problems,
        )

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self.detectors)


def _needs(spec: DetectorSpec | RuntimeSpec) -> str:
    if (missing := spec.missing()) is None:
        return ""
    return f"needs .[{spec.extra}]" if spec.extra else missing.removeprefix(f"{spec.name} ")


def _state(spec: DetectorSpec) -> str:
    if needs := _needs(spec):
        return needs
    if spec.weights:
        return "cached" if spec.weights.cached() else "to download"
    return "give =WEIGHTS" if spec.needs_weights else "built in"
