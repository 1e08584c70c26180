"""Write a row as a bundle, and run a model on new images and video."""
