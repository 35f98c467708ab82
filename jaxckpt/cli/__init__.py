"""The `jaxckpt` command: a module for each subcommand, which `main` imports only when it is asked for."""
