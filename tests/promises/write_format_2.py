"""Wrote format_2/formula.pickle, run with the package as of commit cad1856."""

import pickle
from pathlib import Path

import torch

import fastfuzzy as ff


def formula():
    a = ff.atom(torch.tensor([0.25, 0.5, 1.0]), "x")
    b = ff.atom(torch.tensor([[0.75, 0.0], [0.5, 0.125], [1.0, 0.5]]), "x y")
    guard = ff.atom(torch.tensor([True, False, True]), "x")
    return ff.forall("x", a.iff(ff.exists("y", ~b | a, p=3)) & a.implies(a), where=guard)


if __name__ == "__main__":
    Path(__file__).with_name("format_2").joinpath("formula.pickle").write_bytes(
        pickle.dumps(formula())
    )
