"""A story's graphical model, as DOT text."""

from pmle.models.story.trace import StoryTrace


def _quoted(text: object) -> str:
    escaped = str(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return '"' + escaped.replace("\n", "\\n") + '"'


def to_dot(trace: StoryTrace) -> str:
    """Seen variables are shaded, latents open, covariates boxed, and parameters bare."""
    used = dict.fromkeys(name for own in trace.parameters.values() for name in own)
    covariates = dict.fromkeys(name for name, _ in trace.reads)
    ids = {("column", name): f"v{k}" for k, name in enumerate([*covariates, *trace.variables])}
    ids |= {("parameter", name): f"p{k}" for k, name in enumerate(used)}

    def node(kind: str, name: str, style: str) -> str:
        return f"{ids[kind, name]} [label={_quoted(name)}, {style}];"

    shaded = 'style=filled, fillcolor="gray85"'
    styles = {"draw": f"shape=ellipse, {shaded}", "latent": "shape=ellipse", "add": "shape=diamond"}
    plates: dict[str | None, list[str]] = {
        None: [node("column", n, f"shape=box, {shaded}") for n in covariates]
    }
    for name, variable in trace.variables.items():
        plates.setdefault(variable.per, []).append(node("column", name, styles[variable.role]))

    lines = [node("parameter", name, "shape=plaintext") for name in used]
    for k, (per, nodes) in enumerate(plates.items()):
        label = _quoted("each row" if per is None else f"each {per}")
        lines += [f"subgraph cluster_{k} {{", f"  label={label}; labelloc=b; labeljust=r;"]
        lines += [*(f"  {line}" for line in nodes), "}"]
    for name in trace.variables:
        sources = [("parameter", own) for own in trace.parameters[name]]
        sources += [
            ("column", own) for own in dict.fromkeys(trace.parents[name] + trace.flag_parents[name])
        ]
        lines += [f"{ids[source]} -> {ids['column', name]};" for source in sources]
    return "\n".join(
        [f"digraph {_quoted(trace.model.name)} {{", *(f"  {line}" for line in lines), "}", ""]
    )
