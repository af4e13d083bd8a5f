"""Sphinx settings."""

import os

project = "pymc_infoplan"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"

# Notebooks are stored without outputs. The build runs them, and fails if a cell does.
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 600
nb_merge_streams = True
# The kernels inherit this; under any other backend their figures would not be shown.
os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
