"""Export a measured model as a self-contained bundle, and run models on new images and video."""
