"""A model's chat template is a stranger's program, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from onnxcustom.messages import brief


def compile_template(template: str) -> Callable[..., str]:
    """Compile a template with the options, functions and tags that transformers gives it."""
    try:
        from jinja2 import TemplateError, ext, sandbox
    except ImportError as error:
        raise ImportError("Conversations need Jinja: pip install 'onnxcustom[text]'.") from error

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
    try:
        compiled = environment.from_string(template)
    except TemplateError as error:
        raise ValueError(f"the chat template cannot be read: {brief(str(error))}") from error

    def render(**variables: Any) -> str:
        try:
            return compiled.render({"tools": None, "documents": None} | variables)
        except (TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the chat template fails: {brief(str(error))}") from error

    return render
