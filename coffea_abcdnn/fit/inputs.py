"""All that goes into the fit of one or several results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.fit.about import About, Axis, Verdict
from coffea_abcdnn.fit.export import stage_fit
from coffea_abcdnn.fit.model import Channel
from coffea_abcdnn.validation import Assessment, Validation
from coffea_abcdnn.validation.assessment import Label

__all__ = ["FitInputs"]


@dataclass(frozen=True)
class FitInputs:
    """The channels of a fit, and what its reader must know.

    Attributes:
        channels: The templates.
        axes: Each one's observable.
        verdicts: The validation of each estimate, by its `Channel.run`.
        label: What heads a figure.
        signals: Each hypothesis' `parameters` and `xsec`.
        remarks: Further sentences for the reader of the limits.
    """

    channels: tuple[Channel, ...]
    axes: tuple[Axis, ...]
    verdicts: Mapping[str, Verdict]
    label: Label
    signals: Mapping[str, Mapping[str, Any]]
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, result: Assessment, channels: Sequence[Channel], binnings: Mapping[str, Binning], validation: Validation
    ) -> "FitInputs":
        """Those of one `result`, whose `channels` have these `binnings`, by signal region."""
        axes = tuple(Axis.of(binnings[result.region_name(channel.region)]) for channel in channels)
        verdict = Verdict(verdict=validation.verdict, explanation=validation.explanation)
        signals, remarks = result.record.get("signals", {}), tuple(result.record.get("notes", ()))
        return cls(tuple(channels), axes, {result.name: verdict}, result.label, signals, remarks)

    @classmethod
    def joined(cls, parts: Sequence["FitInputs"], label: Label) -> "FitInputs":
        """Several estimates in one fit. Those of the same name are numbered."""
        marks = [mark for part in parts for mark in {channel.mark for channel in part.channels}]
        if len(set(marks)) < len(marks):
            raise InputError("The same events are given twice, as one run or as two that predict the same yield.")
        counts, channels = Counter(name for part in parts for name in part.verdicts), []
        verdicts: dict[str, Verdict] = {}
        for number, part in enumerate(parts, 1):
            names = {name: name if counts[name] == 1 else f"{name}{number}" for name in part.verdicts}
            channels += [
                each
                if names[each.run] == each.run
                else replace(each, run=names[each.run], period=f"{each.period}{number}")
                for each in part.channels
            ]
            verdicts |= {names[name]: verdict for name, verdict in part.verdicts.items()}
        signals: dict[str, Mapping[str, Any]] = {}
        for name, described in (each for part in parts for each in part.signals.items()):
            if signals.setdefault(name, described)["xsec"] != described["xsec"]:
                signals[name] = {**described, "xsec": None}  # Then μ is no multiple of one cross-section.
        axes = tuple(axis for part in parts for axis in part.axes)
        remarks = tuple(dict.fromkeys(remark for part in parts for remark in part.remarks))
        return cls(tuple(channels), axes, verdicts, label, signals, remarks)

    def linked(self, reports: Sequence[str]) -> "FitInputs":
        """With the path of each verdict's report."""
        pairs = zip(self.verdicts.items(), reports, strict=True)
        return replace(self, verdicts={name: each.model_copy(update={"report": link}) for (name, each), link in pairs})

    def stage(self, folder: Path) -> None:
        """Write the files of `write_fit` into an empty `folder`."""
        axes = {channel.name: axis for channel, axis in zip(self.channels, self.axes, strict=True)}
        about = About(validation=dict(self.verdicts), label=self.label, channels=axes, remarks=list(self.remarks))
        stage_fit(self.channels, folder, about, self.signals)

    def summary(self) -> dict[str, Any]:
        """The part of summary.json with each channel's yields and pruned variations."""

        def numbers(channel: Channel) -> dict[str, Any]:
            negative = {name: each.total for name, each in channel.absorbed.items()}
            return {
                "era": channel.era,
                "prediction": channel.prediction.total,
                "backgrounds": {name: each.total for name, each in channel.backgrounds.items()},
                "net_signals": {name: each.total - negative.get(name, 0) for name, each in channel.signals.items()},
                "pruned_shapes": [[process, nuisance.name] for process, nuisance in channel.pruned],
            }

        return {"channels": {channel.name: numbers(channel) for channel in self.channels}}
