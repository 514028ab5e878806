"""The contents of hists.coffea."""

from typing import TYPE_CHECKING, Any

from coffea_abcdnn.core.template import Binning, Template, stacked_hist
from coffea_abcdnn.validation import Assessment

if TYPE_CHECKING:
    import hist

__all__ = ["histograms"]


def histograms(result: Assessment) -> dict[str, dict[str, "hist.Hist[Any]"]]:
    """Collect the contents of hists.coffea.

    Args:
        result: A run's result.

    Returns:
        The histograms by group, then by feature. A group with nothing in it is left out.
    """
    groups: dict[str, dict[str, hist.Hist[Any]]] = {}

    def add(group: str, binning: Binning, axis: str, templates: dict[tuple[str, ...], Template]) -> None:
        if templates:
            binning = Binning(binning.observable, next(iter(templates.values())).edges, binning.label)
            groups.setdefault(group, {})[binning.name] = stacked_hist(binning, ("region", axis), templates)

    for feature, binning in result.binnings.items():
        varied = {region: templates[feature].variations() for region, templates in result.templates.items()}
        names = dict.fromkeys(name for variations in varied.values() for name in variations)
        # A parameter that does not act in a region leaves it at nominal, not at zero.
        add(
            "prediction",
            binning,
            "variation",
            {(region, name): each.get(name, each["nominal"]) for region, each in varied.items() for name in names},
        )
        add(
            "regions",
            binning,
            "process",
            {
                (region.label, kind): template
                for region in result.control_regions
                for kind, template in region.histograms[feature].items()
            },
        )
        parts: dict[str, dict[tuple[str, ...], Template]] = {"backgrounds": {}, "signals": {}, "observed": {}}
        for name, region in result.signal_regions.items():
            parts["backgrounds"] |= {(name, key): t for key, t in region.background_templates(binning).items()}
            parts["signals"] |= {(name, key): t for key, t in region.signal_templates(binning).items()}
            if region.observed is not None:
                parts["observed"][name, "data"] = binning.fill(region.observed)
        for group, templates in parts.items():
            add(group, binning, "process", templates)
    return groups
