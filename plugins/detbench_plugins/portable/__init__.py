"""What runs an exported model without torch: its card, resizing and decoding."""
