"""`exo completion`."""

from argparse import Namespace

from argcomplete import shellcode


def completion(arguments: Namespace) -> None:
    print(shellcode(["exo"], use_defaults=False, shell=arguments.shell))
