"""Where arrays lie on a mesh, and the collectives that move them."""
