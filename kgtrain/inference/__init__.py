"""A loaded run, and the questions that it answers: predict, score, similar, explain, eval and compare."""
