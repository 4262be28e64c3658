"""DGL-KE's flags and files, translated at the edge. The work is done by the ordinary code."""
