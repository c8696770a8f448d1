"""A story's graphical model in plate notation, as text in Graphviz's DOT language."""

from pmle.models.story.trace import StoryTrace
from pmle.models.story.variables import FIRST

_SHADED = 'style=filled, fillcolor="gray85"'
_STYLES = {
    "covariate": f"shape=box, {_SHADED}",
    "draw": f"shape=ellipse, {_SHADED}",
    "latent": "shape=ellipse",
    "add": "shape=diamond",
    "parameter": "shape=plaintext",
}


def _quoted(text: object) -> str:
    escaped = str(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return '"' + escaped.replace("\n", "\\n") + '"'


def to_dot(trace: StoryTrace) -> str:
    """The graph, with one plate for the rows and one for each grouping."""
    parameters = dict.fromkeys(name for names in trace.parameters.values() for name in names)
    first = [FIRST] if any(FIRST in parents for parents in trace.parents.values()) else []
    covariates = dict.fromkeys([*trace.covariates, *first, *trace.carries])
    column_ids = {name: f"v{k}" for k, name in enumerate([*covariates, *trace.variables])}
    parameter_ids = {name: f"p{k}" for k, name in enumerate(parameters)}

    def node(name: str, role: str) -> str:
        ids = parameter_ids if role == "parameter" else column_ids
        return f"{ids[name]} [label={_quoted(name)}, {_STYLES[role]}];"

    plates: dict[str | None, list[str]] = {None: [node(name, "covariate") for name in covariates]}
    for name, variable in trace.variables.items():
        plates.setdefault(" and ".join(variable.group_columns) or None, []).append(
            node(name, variable.role)
        )

    lines = [node(name, "parameter") for name in parameters]
    for k, (per, nodes) in enumerate(plates.items()):
        label = _quoted("each row" if per is None else f"each {per}")
        lines += [f"subgraph cluster_{k} {{", f"  label={label}; labelloc=b; labeljust=r;"]
        lines += [*(f"  {line}" for line in nodes), "}"]
    for name in (*trace.variables, *trace.carries):
        # An arrow into a carry comes from the row before, and so is dashed.
        style = " [style=dashed]" * (name in trace.carries)
        sources = [parameter_ids[parameter] for parameter in trace.parameters[name]]
        sources += [column_ids[parent] for parent in dict.fromkeys(trace.all_parents(name))]
        lines += [f"{source} -> {column_ids[name]}{style};" for source in sources]
    body = "".join(f"  {line}\n" for line in lines)
    return f"digraph {_quoted(trace.model.name)} {{\n{body}}}\n"
