"""How ranks find each other, and the collectives between them."""
