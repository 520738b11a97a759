"""A Sphinx extension for the public names: what their pages show, and the links to them."""

import inspect
import re

from docutils import nodes
from sphinx import addnodes
from sphinx.util.nodes import make_refnode

NAME_OR_CALL = re.compile(r"(\w+(?:\.\w+)?)(\(.*\))?", re.DOTALL)


def link(app, docname, name, content):
    """`content` as a link to the one documented object whose path ends in `name`, or None."""
    found = [
        entry
        for path, entry in app.env.domains.python_domain.objects.items()
        if f".{path}".endswith(f".{name}") and not entry.aliased
        if "." in name or entry.objtype in ("class", "exception", "function", "module")
    ]
    if len({entry.docname for entry in found}) != 1 or found[0].docname == docname:
        return None
    return make_refnode(app.builder, docname, found[0].docname, found[0].node_id, content)


def link_inline_code(app, doctree, docname):
    """The guide stays plain Markdown, which reads as well in the repository as here."""
    for code in list(doctree.findall(nodes.literal)):
        match = NAME_OR_CALL.fullmatch(code.astext())
        if not match or isinstance(code.parent, nodes.reference | nodes.title):
            continue
        if reference := link(app, docname, match[1], code.deepcopy()):
            code.replace_self(reference)


def resolve_backticks(app, env, reference, content):
    """In a docstring they hold a public name, a parameter or a fitted attribute, or are a fault."""
    if reference["refdomain"] != "py":
        return None
    name = reference["reftarget"]
    if name.endswith("_") or name in parameters_around(reference):
        return content
    return link(app, reference.get("refdoc"), name, content)


def parameters_around(node):
    while node := node.parent:
        if isinstance(node, addnodes.desc):
            for parameter in node[0].findall(addnodes.desc_parameter):
                yield parameter.astext().partition("=")[0].lstrip("*")


def skip_member(app, what, name, member, skip, options):
    """Leave out fitted attributes, which the class describes, and other libraries' protocols."""
    function = getattr(member, "fget", member)
    is_foreign = callable(function) and "onnxcustom" not in str(getattr(function, "__module__", ""))
    is_hook = name.startswith("onnx_") or name.endswith("_request")
    if is_foreign or is_hook or (name.endswith("_") and name != "__call__"):
        return True
    return None


def own_signature(app, what, name, thing, options, signature, returns):
    """A mocked base class, such as ``nn.Module``, would hide the arguments of ``__init__``."""
    if what == "class" and signature == "(*args, **kwargs)":
        _, *names = inspect.signature(thing.__init__).parameters
        return f"({', '.join(names)})", returns
    return None


def setup(app):
    app.connect("autodoc-process-signature", own_signature)
    app.connect("doctree-resolved", link_inline_code)
    app.connect("missing-reference", resolve_backticks)
    app.connect("autodoc-skip-member", skip_member)
    return {"parallel_read_safe": True}
