def is_clear_error(attempt, *words):
    """Whether pyjail failed with one line that holds these words."""
    status, said = attempt
    lines = [line for line in said.splitlines() if all(word in line for word in words)]
    return status == 125 and len(lines) == 1 and lines[0].startswith("pyjail: ") and ";" in lines[0]
