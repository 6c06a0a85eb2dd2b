"""The subcommands, which are clients of the local node. Each is a module, with a function of the
same name, which ends in an underscore if it is a built-in's."""
