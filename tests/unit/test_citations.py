import sys
from types import ModuleType

import pytest

from tta_methods.citations import Citation, format_citation, get_citation
from tta_methods.methods.tent import Tent
from tta_methods.methods.vdp import VDP


@pytest.fixture
def define_plugin(monkeypatch):
    def define(docstring, **attributes):
        monkeypatch.setitem(sys.modules, "plugin", ModuleType("plugin", docstring))
        return type("Plugin", (Tent,), {"__module__": "plugin", **attributes})

    return define


def test_get_citation_parses_the_docstring_of_a_plugin(define_plugin):
    plugin = define_plugin('Doe et al., "A Title,\nContinued", ICML 2031.\n\nDetails.')
    assert get_citation(plugin) == Citation("Doe et al.", "A Title, Continued", "ICML", "2031")


def test_get_citation_prefers_the_attribute(define_plugin):
    citation = Citation("Roe", "Another Title")
    assert get_citation(define_plugin('Doe, "A Title", ICML 2031.', citation=citation)) == citation


def test_get_citation_does_not_inherit(define_plugin):
    plugin = define_plugin("My variant.")
    assert get_citation(plugin) is None
    assert format_citation(plugin) == "My variant."


def test_format_citation_marks_a_reconstruction():
    assert format_citation(Tent).startswith('Wang et al., "Tent: ')
    assert format_citation(VDP).startswith("A reconstruction of Gan et al., ")
