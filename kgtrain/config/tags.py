"""What the rest of kgtrain needs to know about a setting. The schema puts these tags on its fields and sections."""

from enum import StrEnum, auto


class Tag(StrEnum):
    # Chosen from the graph or the machine when a run starts, unless it is given.
    AUTOMATIC = auto()

    # Names files, so a relative value is resolved against the config file's folder.
    PATH = auto()
    # Takes a list of texts, which the command line writes as `[a,b]`.
    LIST = auto()
    # Names the files of the triples.
    INPUT = auto()
    # Says which columns of those files hold what.
    COLUMNS = auto()
    # Says where the entities' labels and types are.
    ENTITY_DETAILS = auto()
    # Names files that describe entities. A run has a copy, so an update reads only those that it is given.
    FEATURES = auto()
    # Decides which triples kgtrain holds out.
    SPLIT = auto()

    # Says how long a run is. A resumed run may be given more.
    LENGTH = auto()
    # Says where and for how long at a time a run trains, and not what it learns. A resumed run may change it.
    FREE_ON_RESUME = auto()
    # Holds for one command only, so a resumed run does not remember it.
    ONE_COMMAND = auto()

    # Says what is learned and how. A warm start inherits it.
    RECIPE = auto()
    # Decides what the values of a row mean, so a warm start cannot change it.
    ROW_MEANING = auto()
    # An update inherits it besides the recipe, so that its metrics answer the same question.
    KEPT_BY_UPDATE = auto()
    # An ensemble takes it from its first member. The other settings are about training, which an ensemble has none of.
    KEPT_BY_ENSEMBLE = auto()

    # Trials may differ in it. The other settings say what is measured and where, which all trials share.
    SEARCHABLE = auto()
    # Says where the data is or what trains on it. A resumed search may change it, if the triples stay the same.
    ENVIRONMENT = auto()

    # Decides which kernels a step is built from. Rates and weights do not, so changing one needs no new check.
    KERNEL = auto()
    # Decides how gradients get from a GPU to rows that are elsewhere.
    QUEUE = auto()
    # Is carried into the steps that are timed to choose between one GPU and several.
    TIMED = auto()
