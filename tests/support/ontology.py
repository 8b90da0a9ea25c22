"""A small ontology with genes, in the layout that examples/gene_ontology.py reads."""

import pytest

np = pytest.importorskip("numpy")

# 0 is the root, 3 has two parents, and the leaves are 3 to 6.
EDGES = [[1, 2, 3, 3, 4, 5, 6], [0, 0, 1, 2, 1, 2, 2]]


def write_data(folder):
    rng, parts = np.random.default_rng(0), {}
    centres = rng.normal(size=(7, 6))
    for name, count in (("train", 120), ("test", 60)):
        leaves = rng.integers(3, 7, count)
        features = centres[leaves] + 0.3 * rng.normal(size=(count, 6))
        features[rng.random(features.shape) < 0.05] = np.nan
        parts |= {
            f"x_{name}": features.astype("float32"),
            f"y_{name}": np.eye(7, dtype=bool)[leaves],
        }
    np.savez(path := folder / "small.npz", edges=np.array(EDGES), scored=np.arange(7) > 0, **parts)
    return path
