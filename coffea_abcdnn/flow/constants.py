"""The tuned numbers of the flow and of its training, each with its reason.

They act only while a model is trained. Those that its output depends on are copied into the model.
"""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Architecture:
    """The constants of the network's formula, which `network` gives. A saved model holds its own.

    Attributes:
        units: K, the number of sigmoids for each feature.
        steepness: a, their common slope.
        reach: Their centres cₖ are evenly spaced from −reach to +reach.
        bias_amplitude: A, the size of each cosine pattern of their biases.
        modes: How many of a feature's modes (shift, log scale, then the bias patterns) depend on the conditioner's
            constant input, on its linear inputs and on its hidden units.
        sparse_modes: The same, with more than `few_features` features.
        few_features: See `sparse_modes`.
        soft_clamp: L, at which the linear inputs L tanh(z/L) level off.
        swish_slope: γ, in the hidden units' activation.
        swish_variance: v, the variance of a hidden unit's argument that is assumed to centre the unit.
        hard_clamp: Inputs z are held within ± this.
        table_steps: Entries for each unit of z, in the table that inverts the untrained sigmoids.
    """

    units: int
    steepness: float
    reach: float
    bias_amplitude: float
    modes: tuple[int, int, int]
    sparse_modes: tuple[int, int, int]
    few_features: int
    soft_clamp: float
    swish_slope: float
    swish_variance: float
    hard_clamp: int
    table_steps: int


class Phase(NamedTuple):
    """A run of Gauss-Newton steps.

    Attributes:
        events: The fewest and the most source events that the flow is evaluated on.
        share: Between those, their number as a share of the target's effective events.
        linearise_at: The steps before which the Jacobians are computed anew.
        least_steps: The fewest steps.
        most_steps: The most.
        tolerance: A member stops once a step moves χ² by less than this for each coefficient that the data fix.
    """

    events: tuple[int, int]
    share: float
    linearise_at: tuple[int, ...]
    least_steps: int
    most_steps: int
    tolerance: float

    def subsample(self, target_events: float) -> int:
        """The number of source events, for so many effective `target_events`."""
        return int(min(max(self.events[0], self.share * target_events), self.events[1]))


class RatioWidths(NamedTuple):
    """First guesses of the prior width of each kind of function in `basis`, as changes of ln n for one bin's step."""

    slope: float
    bumps: tuple[float, ...]
    spike: float
    product: float
    wave: float


FEW_FEATURES = 6  # with more, a flow cannot follow every pair of features, and no test can check that it does

# --- Preprocessing

PREPROCESSING_EVENTS = 100_000  # enough to place the quantiles of a coordinate, and quick to sort
QUANTILE_KNOTS = 61  # of a quantile map: about one for each 0.1σ
VALLEY_SHARE = 0.004  # of the events, between two knots that are evenly spaced: a quarter of the average
RARE_DEFAULT = 0.02  # of the events: the MMD does not see a rarer default value, and the flow would drag it away
POLE_MARGIN = 1e-3  # standard deviations between a bound and its logarithm's pole: an event on the bound stays finite
# Another coordinate replaces the natural one only if 1.3 χ² + 30 is below the natural χ², so that noise cannot choose.
COORDINATE_HANDICAP = (1.3, 30.0)
# The ranges of ln(natural χ² / handicapped χ²) over which a cubic, and then the whole quantile map, fade in. The noise
# of that logarithm is about 0.05.
QUANTILE_FADES = ((-0.35, -0.1), (0.0, 0.5))
SPIKE_REACH = 6.0  # standard deviations within which a spike's events are spread: beyond, Φ rounds to 0 or 1
NOISE_DIGITS = (1009.0, 37.31)  # far apart and incommensurate, so that the features' dequantisation is independent

# --- The network

ARCHITECTURE = Architecture(
    units=8,  # with these three, neighbouring sigmoids overlap and together cover ±3σ
    steepness=1.6,
    reach=3.0,
    bias_amplitude=2.0,  # only a unit: FLOW_WIDTHS are given in it
    modes=(5, 5, 2),  # three bias patterns change a feature's skewness and tails
    sparse_modes=(5, 2, 1),  # the parameter count is quadratic in the features, and a step is cubic in that
    few_features=FEW_FEATURES,
    soft_clamp=4.0,  # so that a stray event cannot take an extreme weight or scale
    swish_slope=1.5,  # so that a hidden unit bends within ±1σ
    swish_variance=0.5,  # this centres the unit, so that it does not mimic a shift
    hard_clamp=50,  # float32 sigmoids underflow soon after
    table_steps=100,  # an untrained flow is then the identity to 0.001σ
)
HIDDEN_UNITS = 18  # of the conditioner, shared among the features, with 2 to 8 for each
WEIGHT_FEATURES, WEIGHT_FEATURES_ALONE = 48, 160  # a weight with no flow to share the work needs more
WEIGHT_FREQUENCIES = (0.5, 1.1)  # in 1/σ: the weight is kept smoother than the MMD's kernel

# --- The prior. Widths are first guesses, in units of the features' spread: the evidence then rescales them.

FLOW_WIDTHS = (0.3, 0.07, 0.03, 0.015, 0.008, 0.005)  # by roughness: a shift is expected to be the largest change
WEIGHT_WIDTHS = (0.03, 0.009, 0.0015)  # linear, slow and fast: small, so that the flow does what it can first
WEIGHT_WIDTHS_ALONE = 20.0  # how much wider they start when there is no flow
# Against a control's own slope. The method assumes that the controls act nearly additively.
SPLINE_WIDTH, INTERACTION_WIDTH, SIGNAL_REGION_WIDTH = 0.3, 0.05, 0.02
CORRECTION_SLOPES = 0.1  # a correction of simulation is expected to be much the same in all regions
INTERACTION_FIRMNESS = 8.0  # measured coefficients that it takes to move an interaction's width: few cells test one
EXTRAPOLATION_SPREAD = 0.5  # the learned widths err on the wide side: toys cover at 68% with half of them

# --- The MMD and its minimisation

MMD_FREQUENCIES = (0.4, 2.5)  # in 1/σ: from the mean's shift down to structure half a standard deviation wide
MMD_RIDGE = 1e-3  # added to the covariance of the random features, most of whose directions are nearly empty
PHASES = (
    Phase((2048, 16384), 0.005, (0, 1, 3, 5, 7, 9), 3, 12, 1.0),  # far from the minimum, few events show the way
    Phase(
        (8192, 65536), 0.04, (0,), 3, 8, 0.1
    ),  # near it the Jacobian hardly changes, and the source's noise must be small
)
UNEXPLAINED_VARIANCE = 0.1  # the share of a subsample's noise that its calibration leaves
CALIBRATION_RIDGE = 1e-3  # so that no direction is calibrated by a few events alone
TRACE_PROBES = 32  # their noise in a prior width is a sixth of its statistical error
STEP_FRACTIONS = (1.0, 0.4, 0.15, 0.05)  # of a step, tried in turn until the loss falls
BOOTSTRAP_REPLICAS, PRIOR_DRAWS = 32, 16  # over the whole ensemble: each error is then known to 13% and 18%
FARTHEST_REWEIGHTING = 1.5  # standard deviations: beyond it, about a tenth of the events carry the weight

# --- Residual weights

RESIDUAL_BINS = 16  # quantile bins: a little finer than the MMD resolves
RESIDUAL_EVIDENCE = 2.0  # the log Bayes factor over noise alone that a feature needs to get weights
RESIDUAL_CHANCE, SPIKE_CHANCE = 0.25, 0.9  # the prior probability that a bin needs a weight: most spikes do

# --- The density ratio

BUMPS, SPARSE_BUMPS = (9, 19), (5,)  # in each row: the fine one follows steps and peaks a third of a σ wide
BUMP_REACH, BUMP_WIDTH = 2.6, 0.8  # in σ, and in spacings: the outermost 0.5% of events follow the slope alone
WAVES, WAVE_FREQUENCIES = 48, (0.6, 2.0)  # in 1/σ: for what involves two or three features, down to 1.5σ wide
RATIO_WIDTHS = RatioWidths(slope=0.5, bumps=(0.15, 0.03), spike=0.3, product=0.1, wave=0.05)  # rougher is smaller
MOST_RATIO_COEFFICIENTS = 1200  # a step is cubic in them
FITTED_NUMBERS = 6e7  # events × (functions + cells), which bounds the memory. Further events are only weighted.
CURVATURE_EVENTS, CURVATURE_GROUPS = 24_000, 32  # twenty events for each coefficient
LARGEST_SUBTRACTED_LOSS = 10.0  # −ln p: no sample measures a smaller chance after a subtraction
MISMODELLING = 0.1  # ε of `reweighter`: on 17 jet variables, pooling all cells (ε = 0) more than doubles the error
LEAST_OVERLAP = 0.05  # the effective share of events: at 1% weights were 80% to 250% off, and at 20% as good as a flow

# --- Blending moved and reweighted events

SHARE_PRIOR = (0.45, 0.35)  # the mean and width of the reweighted share: on collision data either model wins as often
SHARE_NOISE_FACTOR = 1.5  # on the held-out data's noise, for that of their predictions
SHARE_MISFIT = 0.5  # the part of what both models miss that may lie along their difference, and so mimic a share
LARGEST_SHARE = 0.8  # so that the flows' disagreement stays in the uncertainty
OTHER_DISAGREEMENT = 0.6  # without it, up to a third more tests on collision data have p < 0.01
EDGE_TEST_ROWS = 40_000  # twenty of them are the least share beyond an edge that counts
LEAST_SHARE = 0.02  # below it the reweighted events change less than their rows cost

# --- Making events

EVEN_CELL_SHARE = 0.2  # of the rows, sent evenly to a signal region's cells: its rare cells fill the tails
MEMBERS = 4  # by default: more change the shape error of ttbar by under 0.2%
PREDICTED_ROWS, CLOSURE_ROWS = 300_000, 120_000  # at least: a bin of 5% then has 0.8% of noise, and 1.3%
LARGE_REGION = 60_000  # events. Beyond it the rows grow in proportion, so a prediction has five for each event.
LEAST_MEMBER_ROWS = 10_000  # so that each member's cells can be normalised
ROWS_FOR_EACH_VARIED_ROW = 25  # so that the 48 variations take less storage than the nominal
MOST_VARIED_ROWS = 30_000  # a large sample's variations move few events across an edge, so their noise falls anyway
NEIGHBOUR_EVENTS = 10_000  # along each control: a step of 3% then stands clear of their noise
VARIED_WEIGHTS = 16_000  # reweighted events that carry the variations, which are smooth
SMALL_WEIGHT = (
    0.5  # of the typical weight: the events below it are thinned, which halves the rows of a prediction of ttbar
)
# A variation is amplified until it moves events by this many standard deviations, where it is still linear.
VARIATION_DISTANCE, MOST_VARIATION_GAIN = 0.12, 5.0

# --- Responses to perturbations

RESPONSE_EVENTS = 16_000  # of a perturbation, in each cell and in the pool: its smooth effect is then known to 1%
RESPONSE_ROWS = 40_000  # predicted events that carry the responses
ARRIVAL_ROWS = (10_000, 40_000)  # images of a perturbation's own events: of one sign, and if they nearly cancel
RESPONSE_STEP = 0.15  # standard deviations, to each side of a central difference: its bias is 0.15²/6 for a Gaussian
