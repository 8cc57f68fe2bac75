"""Reducers for RDKit's molecules and reactions, whose pickles drop properties and precision."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import TypeFamily, reducer_for

_CHEM = "rdkit.Chem.rdchem"
_NATIVE_CLASSES = (
    (_CHEM, "RWMol"),
    (_CHEM, "Mol"),
    ("rdkit.Chem.rdChemReactions", "ChemicalReaction"),
)


def _native_base(cls: type) -> Any:
    """Return the RDKit class that `cls` is or derives from, or None."""
    known = filter(None, (origins.find_loaded(*kind) for kind in _NATIVE_CLASSES))
    return next((base for base in known if issubclass(cls, base)), None)


@reducer_for(TypeFamily(_CHEM, _native_base), messages=True)
def reduce_molecule(molecule: Any, _destination: Destination) -> Reduced:
    from rdkit.Chem import PropertyPickleOptions as Options

    kind = type(molecule)
    own = (base for base in kind.__mro__ if origins.is_user_module(base.__module__))
    user_methods = {name for base in own for name in vars(base)}
    if not user_methods.isdisjoint(("__reduce__", "__reduce_ex__", "__getinitargs__")):
        return NotImplemented
    base = _native_base(kind)
    binary = base.ToBinary(molecule, Options.AllProps | getattr(Options, "CoordsAsDouble", 0))
    if not user_methods.isdisjoint(("__getstate__", "__setstate__")):
        return _rebuild_molecule, (kind, base, binary), molecule.__getstate__()
    held = attributes.read_all(molecule)
    return _rebuild_molecule, (kind, base, binary), held or None, None, None, attributes.write


@reducer_for(f"{_CHEM}:MolBundle", messages=True)
def reduce_bundle(bundle: Any, _destination: Destination) -> Reduced:
    molecules = [bundle.GetMol(index) for index in range(bundle.Size())]
    held = dict(vars(bundle))
    return _rebuild_bundle, (type(bundle), molecules), held, None, None, attributes.write


def _rebuild_molecule(kind: Any, base: Any, binary: bytes) -> Any:
    molecule = base.__new__(kind)
    base.__init__(molecule, binary)  # a subclass's constructor takes other arguments
    return molecule


def _rebuild_bundle(kind: Any, molecules: list[Any]) -> Any:
    bundle = kind()
    for molecule in molecules:
        bundle.AddMol(molecule)
    return bundle
