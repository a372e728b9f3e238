"""Plain decode, alone or fused with the conv and the norm."""
