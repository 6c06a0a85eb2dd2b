"""A runner process: one rank of one instance, which a node drives over standard input and output.

Every import here delays the loading of a model.
"""

from exo_rs._native import run_runner

if __name__ == "__main__":
    run_runner()
