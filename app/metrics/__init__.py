"""How well scores predict labels, over all ranks and in bounded memory."""
