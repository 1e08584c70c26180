"""Read predictions, whichever tool wrote them."""
