"""Pictures of results. Each function draws on ``ax``, or on a new figure, and returns the Axes."""

import re
from typing import Any

import numpy as np

from dimfold._arguments import check_integer, check_real

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError("Plots need matplotlib. Install it with: pip install 'dimfold[plot]'") from error

__all__ = ["distortion", "loadings", "scores", "scree"]

# More markers than this hide one another, so they are counted into the cells of an image instead.
_MOST_MARKERS = 20_000
_TAB20 = np.array(matplotlib.colormaps["tab20"](np.arange(20)))[:, :3]
_GREY = _TAB20[15]
_PALETTE = _TAB20[[0, 2, 4, 6, 8, 10, 12, 16, 18, 1, 3, 5, 7, 9, 11, 13, 17, 19]]  # strong colours first, no grey


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot

        ax = matplotlib.pyplot.subplots(layout="constrained")[1]
    return ax


def _fitted(model: Any, attribute: str) -> np.ndarray:
    if not hasattr(model, attribute):
        raise TypeError(f"This plot needs a fitted model that has {attribute}, such as PCA(...).fit(X).")
    return np.asarray(getattr(model, attribute))


def _colour_by_value(ax: Axes, values: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    scale = ScalarMappable(Normalize(values[known].min(), values[known].max()), "viridis")
    ax.figure.colorbar(scale, ax=ax)
    return np.where(known[:, None], scale.to_rgba(values)[:, :3], _GREY)


def _colour_by_group(ax: Axes, labels: np.ndarray) -> np.ndarray:
    """The largest groups get a colour each, and the rest share grey."""
    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(label, len(numbers)) for label in map(str, labels.tolist())])
    names = list(numbers)
    largest = np.argsort(-np.bincount(groups), kind="stable")[: len(_PALETTE)].tolist()
    largest.sort(key=lambda group: re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[group]))  # "2" before "10"
    colours = np.tile(_GREY, (len(names), 1))
    colours[largest] = _PALETTE[: len(largest)]
    entries = [(names[group], colours[group]) for group in largest]
    if n_others := len(names) - len(largest):
        entries.append((f"{n_others:,} more", _GREY))
    markers = [Line2D([], [], color=tuple(colour), marker="o", linestyle="") for _, colour in entries]
    legend = ax.legend(
        markers, ["-"] * len(markers), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small"
    )
    for text, (name, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False)  # matplotlib would hide "_a" and typeset "$a$"
    return colours[groups]


def _colours(ax: Axes, labels: Any, n_points: int) -> np.ndarray:
    """An RGB row for each point. This also draws the legend or the colour bar."""
    if labels is None:
        return np.broadcast_to(_PALETTE[0], (n_points, 3))
    is_categorical = str(getattr(labels, "dtype", "")) == "category"
    labels = np.asarray(labels)
    if labels.shape != (n_points,):
        raise ValueError(f"labels must have one entry for each of the {n_points} rows, not shape {labels.shape}.")
    if labels.dtype.kind in "iuf" and not is_categorical:
        values = np.unique(labels[np.isfinite(labels)])
        if len(values) > len(_PALETTE) or (values % 1).any():
            return _colour_by_value(ax, labels)
    return _colour_by_group(ax, labels)


def _view(values: np.ndarray) -> tuple[float, float]:
    """The range of ``values``, less any outliers that would squeeze all the rest into a few cells."""
    low, high = np.quantile(values, [0.001, 0.999])
    reach = (high - low) or np.inf
    near = values[(low - reach <= values) & (values <= high + reach)]
    margin = 0.02 * np.ptp(near) or 0.5 * abs(near[0]) or 0.5
    return near.min() - margin, near.max() + margin


def _draw_density(ax: Axes, x: np.ndarray, y: np.ndarray, colours: np.ndarray) -> None:
    """A cell has the mean colour of its points, and an opacity that grows with the logarithm of their number."""
    (left, right), (bottom, top) = _view(x), _view(y)
    side = min(300, int(len(x) ** 0.5))
    column, row = (x - left) / (right - left) * side, (y - bottom) / (top - bottom) * side
    inside = (np.minimum(column, row) >= 0) & (np.maximum(column, row) < side)
    cells = row[inside].astype(np.intp) * side + column[inside].astype(np.intp)
    counts = np.bincount(cells, minlength=side**2)
    channels = [np.bincount(cells, channel[inside], side**2) / np.maximum(counts, 1) for channel in colours.T]
    opacity = (counts > 0) * (0.3 + 0.7 * np.log1p(counts) / np.log1p(counts.max()))
    image = np.stack([*channels, opacity], axis=-1).reshape(side, side, 4).clip(0, 1)
    ax.imshow(image, origin="lower", extent=(left, right, bottom, top), aspect="auto", interpolation="nearest")
    if n_outside := len(x) - len(cells):
        ax.text(0.99, 0.01, f"{n_outside:,} outside the frame", transform=ax.transAxes, ha="right", va="bottom")


def scores(Y: Any, labels: Any = None, *, components: tuple[int, int] = (0, 1), ax: Axes | None = None) -> Axes:
    """Two columns of ``Y``, as ``transform`` returns it, with a point for each row.

    ``labels`` colours the points: groups get a legend, and measurements a colour bar. Above 20,000 rows the plot is an
    image of the points' density.
    """
    Y = np.asarray(Y)
    if Y.ndim != 2 or Y.shape[1] < 2 or not len(Y):
        raise ValueError(f"Y must be what transform returned, with at least 2 components, but it has shape {Y.shape}.")
    first, second = (check_integer("components", number, 0, Y.shape[1] - 1) for number in components)
    x, y = Y[:, first].astype(np.float64), Y[:, second].astype(np.float64)
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("Y contains NaN or infinity. Drop those rows.")
    ax = _axes(ax)
    colours = _colours(ax, labels, len(Y))
    if len(Y) > _MOST_MARKERS:
        _draw_density(ax, x, y, colours)
    else:
        order = np.random.default_rng(0).permutation(len(Y))  # so that no group lies on top of the others
        size = np.clip(20_000 / len(Y), 3, 30)
        ax.scatter(x[order], y[order], s=size, c=colours[order], alpha=0.8, linewidths=0, rasterized=len(Y) > 2_000)
    ax.set(xlabel=f"Component {first}", ylabel=f"Component {second}")
    return ax


def scree(model: Any, *, ax: Axes | None = None) -> Axes:
    """The share of the variance that each component of a fitted ``model`` explains, and their running total."""
    shares = _fitted(model, "explained_variance_ratio_")
    ax = _axes(ax)
    numbers = np.arange(len(shares))
    ax.stairs(shares, np.arange(len(shares) + 1) - 0.5, fill=True, color="C0")
    total = ax.twinx()
    total.plot(numbers, shares.cumsum(), color="C1", marker="." if len(shares) <= 60 else "")
    for axes, label, colour in ((ax, "Variance explained", "C0"), (total, "Running total", "C1")):
        axes.set_ylabel(label, color=colour)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Component", xlim=(-0.6, len(shares) - 0.4))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return ax


def distortion(result: Any, eps: float = 0.1, *, ax: Axes | None = None) -> Axes:
    """The ratios of squared distances that ``dimfold.distortion`` measured, against the band 1 ± ``eps``."""
    if not hasattr(result, "ratios"):
        raise TypeError(f"result must be what dimfold.distortion(X, Y) returned, not a {type(result).__name__}.")
    eps = check_real("eps", eps, 0, 1, strict=True)
    ratios = np.asarray(result.ratios)
    ax = _axes(ax)
    share = np.floor(1000 * np.mean(abs(ratios - 1) <= eps)) / 1000  # 100% means every pair
    ax.axvspan(1 - eps, 1 + eps, color="C2", alpha=0.2, linewidth=0, label=f"1 ± {eps:g}: {share:.1%} of pairs")
    ax.hist(ratios, bins=80, range=(ratios.min(initial=1 - eps), ratios.max(initial=1 + eps)), color="C0")
    ax.set(xlabel="Squared distance after projection / before", ylabel="Pairs")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax


def loadings(model: Any, component: int = 0, *, n: int = 15, names: Any = None, ax: Axes | None = None) -> Axes:
    """The ``n`` features that weigh most in one component. ``names`` defaults to the column names seen in ``fit``."""
    components = _fitted(model, "components_")
    weights = components[check_integer("component", component, 0, len(components) - 1)]
    names = getattr(model, "feature_names_in_", None) if names is None else np.asarray(names, dtype=object)
    if names is not None and names.shape != weights.shape:
        raise ValueError(f"names must have one entry for each of the {len(weights)} features, not shape {names.shape}.")
    top = np.argsort(-abs(weights), kind="stable")[: check_integer("n", n)]
    top = top[weights[top] != 0]
    ax = _axes(ax)
    ax.barh(range(len(top)), weights[top], color=np.where(weights[top] > 0, "C0", "C3").tolist())
    ax.set_yticks(range(len(top)), [str(name) for name in (top if names is None else names[top])], parse_math=False)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.yaxis.set_inverted(True)
    ax.set_xlabel(f"Loading on component {component}")
    return ax
