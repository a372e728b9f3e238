"""How states are stored, and the operations on whole slots of them."""
