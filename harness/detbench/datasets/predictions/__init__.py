"""Read predictions, whatever wrote them."""
