"""Shell code: parsed by tree-sitter, then followed statement by statement."""
