"""Fits the rates for the formula of core/cost.cc to measured times.

Each kernel's are first fitted to its own times. All are then adjusted together, so that the errors
which remain mislead the ranking as little as they can. A fit starts from the rates that are known,
and moves them only as far as the times demand, since one draw has few calls of each kind.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from jax_rrconv._src.backends.native import Work

# The work and the microseconds of each offer for one call.
Times = Sequence[tuple[Work, float]]
Rates = Mapping[str, float]

# A factor is added only if it lowers the sum of squared logarithmic errors by this many times the
# mean one. That keeps the coefficients few, and those that chance suggests out.
_EVIDENCE = 10
# Errors up to this size count as squares, and larger ones for less.
_USUAL_ERROR = 0.15
# Estimates this close count as a tie. Regret counts this many times as much as a squared error.
_TIE, _REGRET = 0.06, 1
_PARTS = {"start": 0, "steps": 1, "bytes": 2}  # all other counts are arithmetic, the fourth part


class _Model:
    """A coefficient is the logarithm of a count's rate, or of a factor on it for one trait."""

    def __init__(self, rows: Times, weights: np.ndarray, processors: int, known: Rates) -> None:
        works, self.wanted, self.scale = (
            [w for w, _ in rows],
            np.log([t for _, t in rows]),
            np.sqrt(weights),
        )
        names = sorted({name for w in works for name, count in w.counts.items() if count})
        traits = ["", *sorted({name for w in works for name in w.traits})]
        self.keys = [" ".join(filter(None, pair)) for pair in itertools.product(names, traits)]
        shares = [1 if name in ("start", "steps") else processors for name in names]
        self.counts = np.array([[w.counts.get(n, 0) for n in names] for w in works]) / shares
        self.traits = np.array([[w.traits.get(t, not t) for t in traits] for w in works], float)
        self.parts = np.eye(4)[[_PARTS.get(name, 3) for name in names]]

        # At first a new count explains as much as it can without passing the times. A weak pull
        # towards that, and of each factor towards 1, settles what the times leave open. A known
        # coefficient pulls as much as one time does.
        self.free = np.array([" " not in key for key in self.keys])
        rates = [np.exp(self.wanted[count > 0]) / count[count > 0] for count in self.counts.T]
        self.first, self.pull = np.zeros(len(self.keys)), np.where(self.free, 0.05, 0.15)
        self.first[self.free] = [np.log(np.quantile(rate, 0.1) / 2) for rate in rates]
        for i, key in enumerate(self.keys):
            if key in known:
                self.free[i], self.first[i], self.pull[i] = True, np.log(known[key]), 1
        self.values = self.first[self.free]

    def evaluate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For these free coefficients: the logarithms of the estimates, the errors, and the
        derivatives of the latter by all coefficients."""
        coefficients = self.first.copy()
        coefficients[self.free] = values
        terms = self.counts * np.exp(self.traits @ coefficients.reshape(len(self.parts), -1).T)
        parts = terms @ self.parts
        overlapped = np.linalg.norm(parts[:, 1:], axis=1, keepdims=True)
        total = parts[:, :1] + overlapped
        slopes = np.hstack([np.ones_like(total), parts[:, 1:] / overlapped]) @ self.parts.T
        derivatives = (slopes * terms / total * self.scale[:, None])[..., None] * self.traits[
            :, None
        ]
        estimates = np.log(total[:, 0])
        errors = self.scale * (estimates - self.wanted), self.pull * (coefficients - self.first)
        return (
            estimates,
            np.concatenate(errors),
            np.vstack([derivatives.reshape(len(total), -1), np.diag(self.pull)]),
        )

    def rates(self) -> Rates:
        pairs = zip(itertools.compress(self.keys, self.free), np.exp(self.values), strict=True)
        return {key: float(f"{rate:.3g}") for key, rate in pairs}

    def fit(self) -> None:
        """Frees one factor after another, while that helps."""
        while True:
            self.values = optimize.least_squares(
                lambda values: self.evaluate(values)[1],
                self.values,
                lambda values: self.evaluate(values)[2][:, self.free],
                loss="soft_l1", f_scale=_USUAL_ERROR, ftol=1e-4,
            ).x  # fmt: skip
            _, errors, derivatives = self.evaluate(self.values)
            robust = (1 + (errors / _USUAL_ERROR) ** 2) ** -0.25
            errors, derivatives = errors * robust, derivatives * robust[:, None]
            # What each further factor could explain that the present ones cannot.
            basis = np.linalg.qr(derivatives[:, self.free])[0]
            new = derivatives - basis @ (basis.T @ derivatives)
            gains = np.where(self.free, 0, (errors @ new) ** 2 / ((new**2).sum(0) + 1e-12))
            if gains.max() < _EVIDENCE * (errors**2).sum() / len(self.wanted):
                return
            self.values = np.insert(self.values, self.free[: gains.argmax()].sum(), 0)
            self.free[gains.argmax()] = True


def _lower_regret(models: list[_Model], places: list[np.ndarray], regrets: np.ndarray) -> None:
    """``regrets`` is (calls, offers), and ``places`` says where each model's times lie in it."""
    ends = np.cumsum([len(model.values) for model in models])[:-1]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        fits = [model.evaluate(v) for model, v in zip(models, np.split(values, ends), strict=True)]
        estimates = np.full(regrets.shape, np.inf)
        estimates.flat[np.concatenate(places)] = np.concatenate([fit[0] for fit in fits])
        chances = special.softmax(-estimates / _TIE, axis=1)
        expected = (chances * regrets).sum(1, keepdims=True)
        slopes = _REGRET * chances * (expected - regrets) / _TIE
        total, gradients = _REGRET * expected.sum(), []
        for model, place, (_, errors, derivatives) in zip(models, places, fits, strict=True):
            size = np.sqrt(1 + (errors / _USUAL_ERROR) ** 2)
            total += 2 * _USUAL_ERROR**2 * size.sum()
            by_error = 2 * errors / size
            by_error[: len(place)] += slopes.flat[place] / model.scale
            gradients.append((by_error @ derivatives)[model.free])
        return total, np.concatenate(gradients)

    start = np.concatenate([model.values for model in models])
    values = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 200}).x
    for model, own in zip(models, np.split(values, ends), strict=True):
        model.values = own


def fit_costs(
    calls: Sequence[Times], processors: int, known: Mapping[str, Rates]
) -> dict[str, Rates]:
    """Kernels that were not timed keep their known rates."""
    regrets = np.zeros((len(calls), max(map(len, calls))))
    rows, places = collections.defaultdict(list), collections.defaultdict(list)
    for i, offers in enumerate(calls):
        for j, (work, time) in enumerate(offers):
            regrets[i, j] = np.log(time / min(t for _, t in offers))
            rows[work.kernel].append((work, time))
            places[work.kernel].append(i * regrets.shape[1] + j)
    # An estimate matters most where the offer is close to the best.
    models = {
        k: _Model(rows[k], np.exp(-regrets.flat[places[k]]), processors, known.get(k, {}))
        for k in sorted(rows)
    }
    for model in models.values():
        model.fit()
    _lower_regret(list(models.values()), [np.array(places[kernel]) for kernel in models], regrets)
    fitted = {k: dict(sorted({**known.get(k, {}), **m.rates()}.items())) for k, m in models.items()}
    return dict(sorted({**known, **fitted}.items()))
