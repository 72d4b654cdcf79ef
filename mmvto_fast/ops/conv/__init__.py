"""Convs and linear layers, alone or with the norm before them."""
