"""The toolkit that the Mosaic kernels are written in. It knows nothing of the model."""
