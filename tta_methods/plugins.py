"""Registries of built-in and third-party classes, and the import of plug-ins."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from tta_methods.errors import InputError, resolve_choice
from tta_methods.io.files import hash_values

Entry = TypeVar("Entry")
Class = TypeVar("Class", bound=type)


class Registry(Generic[Entry]):
    """Maps lower-case names to classes. A class registers itself when its module is imported.

    Args:
        kind: What the classes are, such as "method", for error messages.
        package: The package whose modules define the built-in classes.
        group: The entry point group that lists installed plug-in modules.
    """

    def __init__(self, kind: str, package: str, group: str) -> None:
        self.kind = kind
        self.package = package
        self.group = group
        self.classes: dict[str, type[Entry]] = {}
        self._has_imported_builtins = False
        self._has_loaded_entry_points = False

    def register(self, name: str) -> Callable[[Class], Class]:
        """Return a class decorator that registers the class as `name` and sets its `name` attribute."""
        if not name.isidentifier():
            raise InputError(
                f"A {self.kind}'s name may hold only letters, digits and underscores, got {name!r}."
            )

        def decorate(cls: Any) -> Any:
            if not cls.__module__.startswith(self.package):
                self._import_builtins()  # so that a name conflict is reported for the plug-in
            # Defining a class again, as a notebook does, replaces it.
            existing = self.classes.get(name.lower(), cls)
            if (existing.__module__, existing.__qualname__) != (cls.__module__, cls.__qualname__):
                raise InputError(
                    f"The name {name!r} already belongs to {existing.__module__}.{existing.__name__}."
                )
            cls.name = name.lower()
            self.classes[cls.name] = cls
            return cls

        return decorate

    def list_names(self) -> list[str]:
        """Return the sorted names of all built-in, installed and imported classes."""
        self._import_builtins()
        if not self._has_loaded_entry_points:
            for entry_point in entry_points(group=self.group):
                with wrap_user_errors(f"Cannot import the plug-in {entry_point.value}"):
                    entry_point.load()
            self._has_loaded_entry_points = True
        return sorted(self.classes)

    def list_classes(self) -> list[type[Entry]]:
        """Return the registered classes, sorted by name."""
        return [self.classes[name] for name in self.list_names()]

    def __getitem__(self, name: str) -> type[Entry]:
        names = self.list_names()
        return self.classes.get(name) or self.classes[resolve_choice(name, names, self.kind)]

    def _import_builtins(self) -> None:
        if not self._has_imported_builtins:
            for module in pkgutil.iter_modules(import_module(self.package).__path__):
                import_module(f"{self.package}.{module.name}")
            self._has_imported_builtins = True


def import_plugin(name: str, kind: str = "plug-in") -> ModuleType:
    """Import and return `name`: a module name, or a path that ends in .py. Errors call it a `kind`."""
    failure = f"Cannot import the {kind} {name}"
    if not name.endswith(".py"):
        with wrap_user_errors(failure):
            return import_module(name)
    if not Path(name).is_file():
        raise InputError(f"No {kind} at {name}.")
    spec: Any = spec_from_file_location(f"tta_plugin_{hash_values(str(Path(name).resolve()))}", name)
    sys.modules[spec.name] = module_from_spec(spec)  # dataclasses look their module up there
    with wrap_user_errors(failure):
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


@contextmanager
def wrap_user_errors(failure: str) -> Iterator[None]:
    """Re-raise an error of the user's code as an `InputError` with the prefix `failure` and its line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if not frame.filename.startswith("<"):
            detail = f" ({frame.filename}, line {frame.lineno})"
        else:  # the import system raised it
            detail = ". A file's name must end in .py" if isinstance(error, ModuleNotFoundError) else ""
        raise InputError(f"{failure}: {type(error).__name__}: {error}{detail}.") from error
