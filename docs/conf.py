"""Sphinx configuration. A build runs every tutorial, and never uses the network."""

import re

from spyrit_deepem import __version__

project = "spyrit_deepem"
release = __version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.intersphinx",
    "sphinx.ext.napoleon",
    "sphinx.ext.mathjax",
    "sphinx-mathjax-offline",
    "sphinx_gallery.gen_gallery",
    "sphinxarg.ext",
]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_attr_annotations = False
napoleon_custom_sections = ["Shape"]
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 88

# The public methods and properties of each class. Its other members are implementation details.
_PATTERN_MEMBERS = ["measure", "split", "light", "build_pattern_images"]
_PUBLIC_MEMBERS = {
    "Acquisition": ["from_repeats", "counts", "select", "fit_detector"],
    "BayesianCompletion": ["forward", "forward_no_prior"],
    "BayesianFidelity": ["fn", "grad", "prox"],
    "Checkpoint": ["load", "save"],
    "DeepEM": ["pretrained", "forward", "reconstruct_with_details", "save"],
    "DeepEMNet": ["pretrained", "reconstruct", "reconstruct_pinv", "reconstruct_with_details"],
    "DensePrior": ["fit", "matrix", "hadamard_variances"],
    "Detector": ["record"],
    "FourierPatterns": ["frequencies", *_PATTERN_MEMBERS],
    "HadamardPatterns": ["indices", *_PATTERN_MEMBERS, "pseudo_inverse", "on_grid"],
    "LinePatterns": _PATTERN_MEMBERS,
    "MatrixPatterns": _PATTERN_MEMBERS,
    "ModelSolver": ["build"],
    "OnnxReconstructor": ["__call__"],
    "PipelineOutput": ["image"],
    "RegionMeans": ["std", "save"],
    "Result": [
        "wavelengths",
        "measure_regions",
        "interval",
        "residual",
        "save",
        "plot",
        "save_report",
    ],
    "ScanPlan": ["count", "plot"],
    "SplitHadamardCamera": ["differenced", "update", "A_dagger", "prox_l2", "compute_sqnorm"],
    "StationaryPrior": ["natural", "fit", "hadamard_variances"],
    "UnsplitCalibrate": ["forward", "sigma"],
}
autosummary_context = {"public_members": _PUBLIC_MEMBERS}

# Each local inventory lists the few objects that these pages link to, so no build downloads one.
_DOCUMENTATION_URLS = {
    "deepinv": "https://deepinv.org/",
    "matplotlib": "https://matplotlib.org/stable/",
    "numpy": "https://numpy.org/doc/stable/",
    "python": "https://docs.python.org/3/",
    "spyrit": "https://spyrit.readthedocs.io/en/master/",
    "torch": "https://docs.pytorch.org/docs/stable/",
}
intersphinx_mapping = {
    name: (url, f"_inventories/{name}.txt") for name, url in _DOCUMENTATION_URLS.items()
}

sphinx_gallery_conf = {
    "examples_dirs": "../tutorials",
    "gallery_dirs": "gallery",
    "backreferences_dir": "api/backreferences",
    "doc_module": ("spyrit_deepem",),
    "filename_pattern": r"\.py",
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "remove_config_comments": True,
    # Sphinx-Gallery would show the return value of the last call in each block.
    "capture_repr": (),
}

# Python expands NumPy's type aliases into long unions of private types.
_EXPANDED_ALIASES = {
    r"~[\w.]*Buffer \|.*?_NestedSequence\[complex \| bytes \| str\]": "~numpy.typing.ArrayLike",
    r"~numpy\.ndarray\[tuple\[[\w.~]+, \.\.\.\], ~numpy\.dtype\[(.*?)\]\]": r"~numpy.ndarray[\1]",
}


def restore_type_aliases(annotation):
    for pattern, alias in _EXPANDED_ALIASES.items():
        annotation = annotation and re.sub(pattern, alias, annotation)
    return annotation


def shorten_signature(app, what, name, obj, options, signature, return_annotation):
    return restore_type_aliases(signature), restore_type_aliases(return_annotation)


def setup(app):
    app.connect("autodoc-process-signature", shorten_signature)
