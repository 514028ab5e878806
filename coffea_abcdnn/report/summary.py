"""The numbers of a result, as plain data: summary.json, and the source of every table."""

import math
from dataclasses import asdict
from typing import Any

from coffea_abcdnn.core.columns import weights
from coffea_abcdnn.core.prediction import Yield
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.report.agreement import agreement
from coffea_abcdnn.validation import Assessment

__all__ = ["summary", "with_error"]


def summary(result: Assessment) -> dict[str, Any]:
    """Collect the contents of summary.json.

    Args:
        result: A run's result.

    Returns:
        Its yields, validation and regions, any `summary()` of the method's diagnostics, and its record.
    """
    validation = result.validation
    describe = getattr(result.estimate.diagnostics, "summary", None)
    own = {
        "name": result.name,
        "yield": _yield(result.total),
        "blind": result.blind,
        "validation": {
            "verdict": validation.verdict,
            "passed": validation.passed,
            "p_value": validation.p_value,
            "explanation": validation.explanation,
            "tests": [
                {**asdict(check), "features": list(check.features), "failed": validation.fails(check)}
                for check in validation.checks
            ],
        },
        "remarks": result.remarks,
        "fit_observable": result.observable,
        "signal_regions": {name: _signal_region(result, name) for name in result.signal_regions},
        "control_regions": {
            region.label: {
                "data": region.data,
                "background": region.background,
                "signals": dict(region.signals),
                "contamination": region.contamination,
            }
            for region in result.control_regions
        },
        **({"diagnostics": describe()} if callable(describe) else {}),
    }
    return own | {key: value for key, value in result.record.items() if key not in own}


def with_error(value: float, error: float) -> str:
    """Write a yield with its error.

    Args:
        value: The yield.
        error: Its error.

    Returns:
        Both to the second digit of the error, and at least to whole events.
    """
    digits = max(0, 1 - math.floor(math.log10(error))) if error > 0 else 0
    return f"{value:,.{digits}f} ± {error:,.{digits}f}"


def _yield(total: Yield) -> dict[str, Any]:
    return {"value": total.value, "error": total.error, "relative_errors": total.relative_errors}


def _signal_region(result: Assessment, name: str) -> dict[str, Any]:
    region, regions = result.signal_regions[name], result.regions
    total = agreement(result, name)
    unblinded = {"p_values": {"yield": total.yield_p_value, "spectrum": total.spectrum_p_value}}
    return {
        "cells": [regions.label(cell) for cell in regions.signal[name]] if regions else [],
        "yield": _yield(result.predictions[name].total),
        "shape_errors": {feature: _shape_errors(template) for feature, template in result.templates[name].items()},
        "backgrounds": {key: float(weights(each.events).sum()) for key, each in region.backgrounds.items()},
        "total_background": {"value": total.value, "error": total.error},
        "signals": {key: float(weights(events).sum()) for key, events in region.signals.items()},
        **({"pseudo_data": result.pseudo_data[name].summary()} if name in result.pseudo_data else {}),
        **({} if region.observed is None else {"observed": float(weights(region.observed).sum()), **unblinded}),
    }


def _shape_errors(template: Template) -> dict[str, float]:
    """Each source's relative error of the bins, as an RMS over the predicted events."""
    filled = template.values > 0
    contents = template.values[filled]
    variances = {**template.budget(), "total": template.errors(rates=False) ** 2}
    return {name: math.sqrt((each[filled] / contents).sum() / contents.sum()) for name, each in variances.items()}
