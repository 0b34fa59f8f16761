"""From Arrow cells to ids, weights, numbers and labels."""
