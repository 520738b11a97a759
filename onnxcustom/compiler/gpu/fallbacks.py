"""Tells the user which nodes a device has left to the CPU."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from onnxcustom.graph import Node, Value
from onnxcustom.graph.traits import SHAPE_READERS
from onnxcustom.runtime import Session

logger = logging.getLogger("onnxcustom")


def log_fallbacks(session: Session, nodes: Mapping[str, Node]) -> None:
    """`nodes` are those of the session's model, by name and in order.

    A node that reads a weight or an activation gets a warning. The rest, which is arithmetic on
    sizes, counters and a batch's integers, belongs on the host.
    """
    if not (on_host := session.host_nodes()):
        return
    computed: set[Value] = set()
    # The runtime adds a Gather where it moves a Transpose past a Shape, and export adds an Identity
    # to pass a counter on.
    added = on_host.keys() - nodes.keys()
    harmless = {name for name in added if on_host[name] in ("Gather", "Identity")}
    for name, node in nodes.items():
        if not any(x in computed or _holds_floats(x) for x in node.inputs):
            harmless.add(name)
        is_fed = any(x.is_input and _holds_floats(x) for x in node.inputs)
        if node.kind not in SHAPE_READERS and (is_fed or computed.intersection(node.inputs)):
            computed.update(node.outputs)
    for level, names, what in (
        (logging.WARNING, on_host.keys() - harmless, "has left to the CPU, with a copy each way,"),
        (logging.DEBUG, on_host.keys() & harmless, "leaves sizes and integers to the CPU, in"),
    ):
        if names:
            listed = ", ".join(f"{on_host[name]} ({name!r})" for name in sorted(names))
            logger.log(level, "%s %s these nodes: %s", session.device, what, listed)


def _holds_floats(x: Value) -> bool:
    return x.type.is_float and x.type.shape not in ((), (1,))
