"""The full attention that a hybrid model has between its linear layers."""
