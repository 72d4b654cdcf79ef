"""How garments are worn: the five layout questions, and their answers as text."""
