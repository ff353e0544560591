"""How each kind of heads starts: its layout, and weights that already guess well."""
