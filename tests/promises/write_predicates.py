"""Wrote format_4/predicates.pt, run with the package as of the commit that added it."""

from pathlib import Path

import torch

import fastfuzzy as ff

FILE = Path(__file__).with_name("format_4") / "predicates.pt"


def objects(shift=0.0):
    network = torch.nn.Bilinear(1, 1, 1)
    for parameter in network.parameters():
        torch.nn.init.constant_(parameter, 0.5 + shift)
    people = torch.tensor([[-1.0], [0.5], [2.0 + shift]])
    near = ff.predicate(network, people, people, logits=True)
    strengths = torch.nn.Parameter(torch.tensor([0.25, 0.75 + shift]))
    link = ff.relation(torch.tensor([[2, 0], [1, 2]]), "x y", 3, values=strengths)
    rule = "forall x, y where Link(x, y): Link(x, y) -> Near(y, x)"
    theory = ff.Theory([rule], symbols={"Link": link, "Near": near})
    formula = ff.forall("x y", link.implies(ff.atom(near, "y x")), where=link)
    return {"theory": theory, "state": theory.state_dict(), "formula": formula, "link": link}


if __name__ == "__main__":
    torch.save(objects(), FILE)
