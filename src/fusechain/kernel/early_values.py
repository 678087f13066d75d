"""Which of a chain's values an earlier launch stores, for the main kernel to read."""

from __future__ import annotations

from ..graph.chain import Chain, base, sums_rows, topological
from ..graph.nodes import Buffer, Node, Pointwise, Product, Reduction
from ..steps.moments import is_moment


def around_row_sums(chain: Chain, summed: set[Node], spread: set[Node]) -> set[Node]:
    """The values around sums across rows that an earlier launch must store."""
    # The other results of those sums go with them, so that the kernel over the rows does nothing else.
    results = summed.intersection(store.value for store in chain.stores) if spread else set()
    # What meets a finished sum is needed after the main kernel, which may have changed its source in place.
    met = {x for node in summed if not sums_rows(node) for x in node.operands if x not in summed}
    met |= set(filter(is_moment, summed))  # It meets its operand's first value.
    changed = {x for x in met if chain.written and not set(chain.written).isdisjoint(topological([x]))}
    return spread | results | changed


def before_second_pass(chain: Chain, summed: set[Node], spread: set[Node]) -> list[Node]:
    """The results that a sum across rows starts from, such as a residual before a group norm.

    The first pass stores them. The second then reads one tensor, where it would read both terms again.
    """
    sources = set(topological(spread)) - summed if not chain.written else set()
    return [store.value for store in chain.stores if store.value in sources and _has_several_sources(store.value)]


def turned(chain: Chain, widest: int) -> set[Node]:
    """For a norm of a transposed stream whose rows are wider than `widest`: the sum with the residual.

    A tile can hold few such rows, so its runs along them would be short. A first launch turns the sum in square tiles,
    and the norm then reads plain rows.
    """
    nodes = chain.nodes()
    reductions = [x for x in nodes if isinstance(x, Reduction)]
    if not reductions or chain.written or any(isinstance(x, Product) or sums_rows(x) for x in nodes):
        return set()
    shape = reductions[0].operands[0].shape
    if reductions[0].axes != (len(shape) - 1,) or not (isinstance(shape[-1], int) and shape[-1] > widest):
        return set()

    def is_transposed(node: Node) -> bool:
        return isinstance(node, Buffer) and node.shape == shape and node.order[-1] != node.ndim - 1

    def leaves_plain_rows(value: Node) -> bool:
        rest = [node for x in chain.stores if x.value is not value for node in (base(x.target), x.value)]
        return not any(map(is_transposed, topological(rest, lambda node: () if node is value else node.operands)))

    transposed = next(filter(is_transposed, chain.inputs), None)
    whole_rows = topological(store.value for store in chain.stores if store.value.shape == shape)
    if transposed is None or reductions[0] not in whole_rows:  # A chain that only reduces its rows reads them once.
        return set()
    # Of the values on the way to the first reduction, take the last that is as narrow as the stream.
    values = [x for x in topological(reductions[0].operands) if x.shape == shape and x.dtype == transposed.dtype]
    return set([x for x in values if _has_several_sources(x) and leaves_plain_rows(x)][-1:])


def _has_several_sources(node: Node) -> bool:
    sources = [x for x in topological([node]) if isinstance(x, Buffer) and x.shape == node.shape]
    return isinstance(node, Pointwise) and len(sources) > 1
