"""The neural autoregressive flow of ABCDnn (arXiv:2008.03636) and its training. They need only numpy and torch.

An event x in cell c₀ of the grid of control variables is sent to cell c in five steps:

    preprocessor, coordinate   t = g(x)                     unbounded coordinates
    standardisation            z = (t − m_c₀) A_c₀          zero mean and unit covariance
    design                     θ_c = Σₐ D_ca βₐ             the network's parameters in cell c
    network                    y = T(z; θ_c), w(z; θ_c)     the flow (Eqs. 6 and 7), and an event weight
    residual_weights           w ← w · r_c(y)               structure too narrow for the flow

`ensemble` runs these steps, and `fit` trains an ensemble. Training (`train`) finds the coefficients β: it minimises
the loss of `mmd` with the penalty of `prior`, by the steps of `gauss_newton`, on the hardware that `schedule` picks.
The loss compares the target's `embedding` with that of the flow's images of a `subsample` of the source.
`response` finds what a small change of the training events would do to β.

The member that only reweights real events needs no torch. `density_ratio` fits each cell's log density in the
functions of `basis`, with the same `design`, and `reweighter` turns it into weights.

`constants` has the tuned numbers, and docs/method_note.md the whole method.
"""
