"""Print the manual's page of operators: python _doc/make_operator_table.py > _doc/operators.md"""

from collections import defaultdict

from onnx import defs

from onnxcustom.autodiff.registry import FLAT, LOWERINGS, RULES
from onnxcustom.frontend import tracing
from onnxcustom.graph.schemas import Operator

NEWEST_OPSET = 28
RESTATED = {*LOWERINGS, *tracing.RESTATED}
KINDS = {
    "rule": "has a gradient formula of its own",
    "lowered": "is restated in other operators",
    "expanded": "is replaced by its function body from the ONNX standard",
    "zero slope": "gives floats that do not vary smoothly with its inputs",
    "no slope": "takes no floats or gives none",
    "refused": "raises `UnsupportedModelError` if a gradient has to cross it",
}
INTRODUCTION = f"""\
# Operators

How each operator, up to opset {NEWEST_OPSET}, is differentiated. An operator matters only if it
lies between a trained weight and the loss; anywhere else, onnxruntime just has to run it. A rule
may still refuse a rare setting, with an error that names it. You can
[add a rule](extending.md#adding-an-operator).

<!-- Written by: python _doc/make_operator_table.py > _doc/operators.md -->
"""


def registered(key):
    return "rule" if key in RULES else "lowered" if key in RESTATED else None


def has_floats(schema, formals):
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    return any("float" in t for f in formals for t in allowed.get(f.type_str, [f.type_str]))


def kind_of(schema):
    key = "", schema.name
    if registered(key):
        return registered(key)
    if key in FLAT:
        return "zero slope"
    if not (has_floats(schema, schema.inputs) and has_floats(schema, schema.outputs)):
        return "no slope"
    return "expanded" if schema.has_function or schema.has_context_dependent_function else "refused"


def operators():
    """The names of the operators, by domain and by kind."""
    found = defaultdict(lambda: defaultdict(set))
    for name in {schema.name for schema in defs.get_all_schemas()}:
        schema = Operator(name, "", NEWEST_OPSET).schema
        if schema is not None and not schema.deprecated:
            found["ai.onnx"][kind_of(schema)].add(name)
    for domain, name in (*RULES, *RESTATED):
        if domain:
            found[domain][registered((domain, name))].add(name)
    return found


def page():
    lines = [INTRODUCTION, "| kind | the operator |", "|---|---|"]
    lines += [f"| {kind} | {meaning} |" for kind, meaning in KINDS.items()]
    for domain, kinds in sorted(operators().items()):
        lines += [f"\n## {domain}\n", "| kind | operators |", "|---|---|"]
        lines += [f"| {k} | {', '.join(sorted(kinds[k]))} |" for k in KINDS if k in kinds]
    return "\n".join([*lines, "\nAny other operator is refused."])


if __name__ == "__main__":
    print(page())
