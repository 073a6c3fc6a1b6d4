"""Each module's BUILDERS maps an operator's name to a function that turns a Draw into a Case."""
