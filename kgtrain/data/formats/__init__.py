"""Reading files: triples (`triples`), node tables (`nodes`), lists and id maps (`lists`), and `vectors`."""
