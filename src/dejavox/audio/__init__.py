"""Audio in: any supported file to mono samples."""
