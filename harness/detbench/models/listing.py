"""The result of `detbench list`: what the plugins offer, and what is installed and cached."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from detbench.core.tables import Tabular
from detbench.models.registry import Registry
from detbench.models.specs import DetectorSpec, RuntimeSpec

if TYPE_CHECKING:
    import pandas as pd


class Entry(NamedTuple):
    """One detector's line in the list."""

    detector: str
    family: str
    licence: str
    weights: str
    """`cached`, `to download`, `give =WEIGHTS`, `built in`, or what must be installed first."""
    trains: bool
    published_ap: float | None
    published_by: str
    weights_licence: str
    needs: str
    """What must be installed first. It is empty if nothing."""


@dataclass(frozen=True)
class Catalogue(Tabular):
    """The outcome of `list_plugins`."""

    detectors: list[Entry]
    runtimes: dict[str, str]
    """For each runtime's name, what must be installed first. It is empty if nothing."""
    nms_methods: list[str]
    problems: list[str]
    """A message for each plugin that is broken, or that offers a name which another has."""

    @classmethod
    def of(cls, registry: Registry) -> Catalogue:
        """List everything in a registry, without importing a framework or downloading anything."""
        return cls(
            [
                Entry(
                    spec.name,
                    spec.family,
                    spec.licence,
                    _weights_state(spec),
                    bool(spec.train),
                    spec.published_ap,
                    spec.published_by,
                    spec.weights_licence,
                    _needs(spec),
                )
                for spec in registry.detectors.values()
            ],
            {name: _needs(spec) for name, spec in registry.runtimes.items()},
            list(registry.nms_methods),
            registry.problems,
        )

    @property
    def table(self) -> pd.DataFrame:
        """A table with one line for each detector."""
        import pandas as pd

        return pd.DataFrame(self.detectors)


def _needs(spec: DetectorSpec | RuntimeSpec) -> str:
    """Say what must be installed before a detector or runtime works, or return "" if nothing."""
    if (missing := spec.missing()) is None:
        return ""
    return f"needs .[{spec.extra}]" if spec.extra else missing.removeprefix(f"{spec.name} ")


def _weights_state(spec: DetectorSpec) -> str:
    """Say whether a detector's weights are at hand, or what must be installed first."""
    if needs := _needs(spec):
        return needs
    if spec.weights:
        return "cached" if spec.weights.cached() else "to download"
    return "give =WEIGHTS" if spec.needs_weights else "built in"
