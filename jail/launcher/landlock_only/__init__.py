"""The helper processes of the landlock runner, which makes no namespace."""
