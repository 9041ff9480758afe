"""Ways to the stock gradients that take less time or memory. Each can be left out alone."""
