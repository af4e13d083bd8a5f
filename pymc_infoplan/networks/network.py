"""`GeneNetwork`: a causal network of genes, which a planner takes in place of a PyMC model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import pandas as pd
from numpy.typing import ArrayLike

from pymc_infoplan.core.combinations import refuse_clashes
from pymc_infoplan.errors import ModelError, OptionError, fraction
from pymc_infoplan.networks import results
from pymc_infoplan.networks.graph_prior import read_graph_prior
from pymc_infoplan.networks.plot import plot_network
from pymc_infoplan.networks.prior import NetworkPrior, fix_prior
from pymc_infoplan.networks.problem import NetworkProblem
from pymc_infoplan.networks.results import Posterior
from pymc_infoplan.networks.samplers import choose_sampler
from pymc_infoplan.networks.schema import NetworkSchema
from pymc_infoplan.networks.tables import (
    ACTION_COLUMNS,
    as_columns,
    check_genes,
    read_data,
    read_interventions,
)
from pymc_infoplan.problem import ProblemSource, Setup

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from networkx import DiGraph


class GeneNetwork(ProblemSource):
    """An unknown causal network, in which each gene is linear in its parents plus Gaussian noise.

    Pass it to `Planner` in place of a PyMC model. The target is the graph, whose prior is uniform
    over the acyclic graphs that the rules allow. The posterior holds ``edges`` (0 or 1) and
    ``weights``, with dims (``parent``, ``child``).

    Parameters
    ----------
    genes : list of str
        From 2 to 60 names.
    data : DataFrame, optional
        A row per sample and a column per gene. The optional column ``knockout`` names a gene
        that was clamped to ``level`` (default 0), and ``drug`` one that was treated and then
        measured. Rows with neither are observational. The table is read once.
    prior : NetworkPrior, optional
        By default the centre and scale come from the observational rows, of which there must
        then be two or more.
    drug_effect : {"cut", "shift"}
        What a drug does to its target. "cut" cuts it off from its parents. "shift" leaves it
        following them, and moves its level by an unknown amount, of the prior's `drug_sd`.
    max_parents : int
        The most parents that a gene may have, up to 15.
    required, forbidden : lists of (parent, child)
        Edges that are known to be present, or absent.
    moves : {"auto", "exact", "mixed", "edge"}
        How graphs are sampled. "exact" draws them independently, for up to 15 genes. "edge" adds,
        deletes and reverses edges; "mixed" also replaces and exchanges parents. "auto" is "exact"
        where it serves, and "mixed" beyond.
    effort : float
        Multiplies the number of proposals of "mixed" and "edge". Raise it if chains disagree.

    Examples
    --------
    >>> import pymc_infoplan as ip
    >>> data = {"a": [0.9, 1.4, 0.2], "b": [1.7, 2.9, 0.6], "c": [0.3, -0.2, 0.1]}
    >>> network = ip.GeneNetwork(["a", "b", "c"], data)
    >>> network
    <GeneNetwork of 3 genes, with 3 rows>
    >>> planner = ip.Planner(network, network.knockouts())
    >>> plan = planner.ask()
    >>> planner.tell({"knockout": "a"}, {"b": 0.1, "c": -0.4})
    >>> len(network.edge_table(planner))
    6
    """

    def __init__(
        self,
        genes: Iterable[str],
        data: pd.DataFrame | Mapping[str, ArrayLike | Sequence[str | None]] | None = None,
        *,
        prior: NetworkPrior | None = None,
        drug_effect: Literal["cut", "shift"] = "cut",
        max_parents: int = 5,
        required: Iterable[tuple[str, str]] = (),
        forbidden: Iterable[tuple[str, str]] = (),
        moves: Literal["auto", "exact", "mixed", "edge"] = "auto",
        effort: float = 1.0,
    ) -> None:
        if not isinstance(prior, NetworkPrior | None):
            raise OptionError(f"prior must be an ip.NetworkPrior; got a {type(prior).__name__}.")
        self._genes = check_genes(genes)
        self._rules = read_graph_prior(self._genes, max_parents, required, forbidden)
        self._sampler = choose_sampler(moves, effort, self._rules)
        self._samples = read_data(self._genes, data)
        self._prior = fix_prior(prior or NetworkPrior(), self._genes, self._samples, drug_effect)

    def __repr__(self) -> str:
        return f"<GeneNetwork of {len(self._genes)} genes, with {len(self._samples.levels)} rows>"

    @property
    def genes(self) -> list[str]:
        """The names of the genes."""
        return list(self._genes)

    def knockouts(self, level: float | None = None) -> pd.DataFrame:
        """Return the table of actions: knock out each gene in turn, or none.

        Parameters
        ----------
        level : float, optional
            The level that a knocked-out gene is clamped to, if not 0. It adds a column ``level``.

        Returns
        -------
        DataFrame
            The column ``knockout`` holds None, to observe only, and then each gene's name.

        Examples
        --------
        >>> import pymc_infoplan as ip
        >>> ip.GeneNetwork(["a", "b"]).knockouts()["knockout"].tolist()
        [None, 'a', 'b']
        """
        genes = self._genes
        cells = {"knockout": [None, *genes], "level": [0.0, *[level] * len(genes)]}
        columns = as_columns(
            genes, read_interventions(genes, cells, ["a clamp"] * (len(genes) + 1))
        )
        # Under pandas' text dtype, None would turn into NaN.
        table = pd.DataFrame({"knockout": pd.Series(columns["knockout"], dtype=object)})
        return table if level is None else table.assign(level=columns["level"])

    def edge_table(self, posterior: Posterior) -> pd.DataFrame:
        """Return a row for each ordered pair of genes, the most probable edge first.

        Parameters
        ----------
        posterior : Planner, or the result of its `to_arviz`

        Returns
        -------
        DataFrame
            ``parent``, ``child``; ``probability`` of the edge and ``reverse``, of the opposite
            one; ``weight`` and ``weight_sd``, the change in the child per unit of the parent if
            the edge exists (NaN if too few draws have it); ``mean_weight``, with absence as 0.

        Examples
        --------
        >>> likely = network.edge_table(planner).query("probability > 0.9")
        """
        return results.edge_table(self._genes, posterior)

    def to_networkx(self, posterior: Posterior, *, threshold: float = 0.5) -> "DiGraph":
        """Return a `networkx.DiGraph` of the edges with a probability above `threshold`.

        Edges carry the columns of `edge_table`. They are judged one by one, so together they can
        form a cycle. Needs the extra ``[networkx]``.

        Parameters
        ----------
        posterior : Planner, or the result of its `to_arviz`
        threshold : float
            From 0 to 1.

        Returns
        -------
        networkx.DiGraph
            Every gene is a node, with or without edges.

        Examples
        --------
        >>> sorted(network.to_networkx(planner, threshold=0.9).nodes)
        ['a', 'b', 'c']
        """
        return results.to_networkx(self._genes, self._likely(posterior, threshold))

    def plot(
        self, posterior: Posterior, *, threshold: float = 0.5, ax: "Axes | None" = None
    ) -> "Axes":
        """Draw the edges with a probability above `threshold`.

        Width shows the probability. An arrow activates and a bar represses.

        Parameters
        ----------
        posterior : Planner, or the result of its `to_arviz`
        threshold : float
            From 0 to 1.
        ax : matplotlib.axes.Axes, optional
            Default: those of a new figure, with a legend.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> ax = network.plot(planner, threshold=0.8)
        """
        return plot_network(self._genes, self._likely(posterior, threshold), ax)

    def _likely(self, posterior: Posterior, threshold: float) -> pd.DataFrame:
        threshold = fraction("threshold", threshold)
        table = self.edge_table(posterior)
        return table[table["probability"] > threshold]

    def _problem(self, setup: Setup) -> NetworkProblem:
        refuse_clashes(setup.features | NetworkProblem.features)
        if self._prior is None:
            rows = len(self._samples.observational)
            raise ModelError(
                "The default prior takes its centre and scale from two or more observational rows "
                f"of data; got {rows}. Add some, or pass an explicit prior in the units of the "
                "levels: GeneNetwork(..., prior=ip.NetworkPrior(centre=..., scale=...))."
            )
        shown = tuple(name for name in ACTION_COLUMNS if name in setup.example)
        schema = NetworkSchema(self._genes, self._prior, shown)
        return NetworkProblem(schema, self._prior, self._rules, self._sampler, self._samples)
