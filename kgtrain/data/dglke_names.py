"""What DGL-KE calls its models, and the files that map ids to entities and to relations."""

MODEL_NAMES = ("TransE", "TransE_l1", "TransE_l2", "TransR", "RESCAL", "DistMult", "ComplEx", "RotatE", "SimplE")

BUILT_IN_MAPS = "entities.dict", "relations.dict"
WRITTEN_MAPS = "entities.tsv", "relations.tsv"  # What it writes for a file of names.
COUNTED_MAPS = "entity2id.txt", "relation2id.txt"  # Beside these, a triple's columns are head, tail, relation.
