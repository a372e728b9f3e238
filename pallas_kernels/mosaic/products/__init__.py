"""Matrix products on the tensor cores. New kernels use `tile_products` or `strip_products`."""
