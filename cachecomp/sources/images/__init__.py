"""Image files: listing, hashing, decoding and resizing them."""
