"""A closure test of ABCDnn: one control region, predicted from the others alone."""

from dataclasses import dataclass

from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.prediction import Closure, Prediction, Shape, Yield
from coffea_abcdnn.methods.abcd.stencil import ClosureLayout
from coffea_abcdnn.methods.abcdnn.blend import blended
from coffea_abcdnn.methods.abcdnn.inputs import Inputs
from coffea_abcdnn.methods.abcdnn.predictor import Predictor
from coffea_abcdnn.methods.abcdnn.stacking import Contest

__all__ = ["ClosureTest"]


@dataclass(frozen=True)
class ClosureTest:
    """A held-out region's data and each model's prediction of them, before the models are blended.

    Attributes:
        region: Its label.
        total: Its predicted yield.
        moved: The flows' shape, or None if they have no share.
        weighted: The reweighted events' shape, likewise.
        observed: Its data, less the known backgrounds.
        tests_yield: Whether its yield says anything about the signal region's.
        neighbours: As for a `Prediction`.
    """

    region: str
    total: Yield
    moved: Shape | None
    weighted: Shape | None
    observed: Columns
    tests_yield: bool
    neighbours: tuple[Columns, ...]

    @classmethod
    def of(cls, predictor: Predictor, inputs: Inputs, layout: ClosureLayout, share: float | None) -> "ClosureTest":
        """Train and predict.

        Args:
            predictor: One that does not see the held-out region.
            inputs: The samples that do hold it.
            layout: The region.
            share: The reweighted events' share, or None if it is yet to be chosen.

        Returns:
            The test. It keeps nothing of the training, which is large.
        """
        [(region, cells)] = layout.regions.signal.items()
        return cls(
            region,
            predictor.yields[region].total,
            None if share == 1 else predictor.moved[region],
            None if share == 0 else predictor.reweightings[region].shape(predictor.rows(region)),
            inputs.data.within(layout.regions, cells).output(inputs.columns),
            layout.tests_yield,
            predictor.neighbours(region),
        )

    def contest(self) -> Contest:
        """Both models' events, and the data."""
        assert self.moved is not None
        assert self.weighted is not None
        return Contest(self.moved.events(), self.weighted.events(), self.observed)

    def closure(self, share: float) -> Closure:
        """The test of the prediction with the reweighted events at this `share`."""
        prediction = Prediction(self.total, blended(self.moved, self.weighted, share), neighbours=self.neighbours)
        return Closure(self.region, prediction, self.observed, self.tests_yield)
