"""Sphinx's settings for the site. Nothing here may load anything from a network."""

from html import escape
from typing import Any

import latex2mathml.converter
from docutils import nodes
from sphinx.application import Sphinx

import rgpr

project = "rgpr"
html_title = f"rgpr {rgpr.__version__}"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
smartquotes = False  # They would turn the -- of an option into a dash.
suppress_warnings = ["myst.header", "mystnb.unknown_mime_type", "toc.not_included"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
myst_dmath_double_inline = True
nb_execution_mode = "off"
nb_merge_streams = True

default_role = "literal"  # Docstrings mark code with single backticks, as Markdown does.
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
autosummary_generate = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_theme_options: dict[str, Any] = {"top_of_page_buttons": []}
html_static_path = html_css_files = ["site.css"]
html_math_renderer = "mathml"
html_show_search_summary = False  # A page that is opened from the disk cannot fetch another.
html_copy_source = html_use_index = html_domain_indices = False
html_show_copyright = html_show_sphinx = False
pygments_style, pygments_dark_style = "xcode", "github-dark"


def _formula(writer: Any, node: nodes.math | nodes.math_block) -> None:
    """Browsers draw MathML by themselves, with neither a script nor a font of ours."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    try:
        writer.body.append(latex2mathml.converter.convert(node.astext(), display=display))
    except Exception:  # Its errors have no common class.
        writer.body.append(f"<code>{escape(node.astext())}</code>")
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    """Sphinx calls this."""
    app.add_html_math_renderer("mathml", (_formula, None), (_formula, None))
