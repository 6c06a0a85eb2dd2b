"""The subcommands, which are clients of the local node. Each is a module, with a function of the
same name."""
