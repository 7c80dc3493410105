import tta_methods
from tta_methods.methods.midea import MiDEA


def test_method_class_is_reachable_by_attribute(monkeypatch):
    monkeypatch.delattr(tta_methods.methods, "midea")
    monkeypatch.delattr(tta_methods, "methods")
    assert tta_methods.methods.midea.MiDEA is MiDEA
    assert not hasattr(tta_methods.methods, "missing")


def test_public_names_resolve():
    assert all(getattr(tta_methods, name) for name in tta_methods.__all__)
