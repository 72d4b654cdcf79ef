"""Where samples come from: VITON-HD, DressCode and manifests, and the readers of their files."""
