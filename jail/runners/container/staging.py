def objection(name, plan):
    return "not ready"
